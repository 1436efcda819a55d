# Rscript peers.R TASK FILE prints the seconds that one TASK takes on a table with response y.
task <- commandArgs(TRUE)[1]
d <- read.csv(commandArgs(TRUE)[2])
predictors <- setdiff(names(d), "y")
X <- data.matrix(d[predictors], rownames.force = FALSE)
full <- reformulate(predictors, "y")
set.seed(11)

if (task == "lmSubsets_draw") {
  # A draw's risk is RSS + size on its own noise-free table. A large spare residual makes log(RSS) linear.
  model <- lm(d$y ~ scale(X))
  upper <- qr.R(model$qr)[-1, -1]
  centre <- upper %*% coef(model)[-1]
  padded <- rbind(upper, matrix(0, 3, ncol(X)))
}
if (task == "leaps_replicate") sums <- c(nrow(X), colSums(X))

tasks <- list(
  lmSubsets_by_size = function() lmSubsets::lmSubsets(full, d),
  lmSubsets_bic = function() lmSubsets::lmSelect(full, d, penalty = "BIC"),
  lmSubsets_fit = function() lmSubsets::lmSelect_fit(cbind(1, X), X[, 1] + 0.3 * X[, 3] + rnorm(nrow(X)), include = 1),
  lmSubsets_draw = function() {
    sigma <- sqrt(deviance(model) / rchisq(1, df.residual(model)))
    lmSubsets::lmSelect_fit(padded, c(centre / sigma + rnorm(ncol(X)), 1000, 0, 0), penalty = nrow(padded) / 1e6)
  },
  leaps_by_size = function() leaps::regsubsets(X, d$y, nvmax = ncol(X), really.big = TRUE),
  leaps_forward = function() leaps::regsubsets(X, d$y, nvmax = ncol(X), method = "forward"),
  leaps_backward = function() leaps::regsubsets(X, d$y, nvmax = ncol(X), method = "backward"),
  step_both = function() step(lm(y ~ 1, d), full, trace = 0),
  leaps_replicate = function() {
    s <- sample.int(nrow(X), 500, useHash = TRUE)
    rows <- X[s, ]
    search <- leaps::regsubsets(rows, d$y[s], nvmax = ncol(X), method = "forward")
    columns <- search$vorder[seq_len(which.min(500 * log(search$ress) + 2 * seq_along(search$ress)))]
    sums[columns] %*% .lm.fit(cbind(1, rows)[, columns], d$y[s])$coefficients
  }
)

for (package in c("leaps", "lmSubsets")) suppressMessages(requireNamespace(package, quietly = TRUE))
# Ever longer batches, until one takes half a second. The clock is read, and garbage collected, only between them.
runs <- 1
repeat {
  elapsed <- system.time(for (i in seq_len(runs)) tasks[[task]]())[["elapsed"]]
  if (elapsed > 0.5) break
  runs <- 4 * runs
}
cat(elapsed / runs)
