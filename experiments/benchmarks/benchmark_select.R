# Usage: benchmark_select.R TASK FILE. Prints the seconds that one run takes.
arguments <- commandArgs(TRUE)
d <- read.csv(arguments[2])
X <- cbind(1, as.matrix(d[names(d) != "y"]))
y <- d$y
invisible(requireNamespace("lmSubsets"))

tasks <- list(
  forward = function() step(
    lm(y ~ 1, d), reformulate(setdiff(names(d), "y")), direction = "forward", k = log(nrow(d)), trace = 0
  ),
  cv = function() {
    fold <- sample(rep_len(1:10, nrow(X)))
    lmSubsets::lmSubsets_fit(X, y, include = 1)
    for (k in 1:10) {
      train <- fold != k
      subsets <- as.matrix(lmSubsets::lmSubsets_fit(X[train, ], y[train], include = 1)$subset)
      for (i in which(!is.na(subsets[, 1]))) {
        at <- subsets[i, ]
        sum((y[!train] - X[!train, at, drop = FALSE] %*% .lm.fit(X[train, at, drop = FALSE], y[train])$coefficients)^2)
      }
    }
  },
  bootstrap = function() for (b in 1:200) {
    rows <- sample.int(nrow(X), replace = TRUE)
    lmSubsets::lmSelect_fit(X[rows, ], y[rows], include = 1, penalty = "BIC")
  }
)

seconds <- function() system.time(tasks[[arguments[1]]]())[["elapsed"]]
first <- seconds()
cat(if (first > 3) first else median(replicate(5, seconds())))
