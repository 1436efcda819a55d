# Usage: benchmark_study.R JOB FILE, where FILE is a population whose first column is the response y.
# Prints the seconds that one replicate takes: draw 500 rows, fit, and estimate the total with no standard error.
args <- commandArgs(trailingOnly = TRUE)
data <- as.matrix(read.csv(args[2]))
y <- data[, 1]
x <- cbind(1, data[, -1])
totals <- colSums(x)

lasso_at <- function(lambda) function(rows) {
  fit <- glmnet::glmnet(x[rows, -1], y[rows], lambda = lambda * sd(y[rows]))
  fit$a0 * totals[1] + totals[-1] %*% as.matrix(fit$beta)
}
lasso <- lasso_at(0.01)
lasso_path <- lasso_at(c(0.1, 0.03, 0.01, 0.003, 0.001))

family <- binomial()
logistic <- function(rows) sum(plogis(x %*% suppressWarnings(glm.fit(x[rows, ], y[rows], family = family))$coefficients))

replicate_of <- match.fun(args[1])
draw <- function() sample.int(length(y), 500, useHash = TRUE)
for (i in 1:5) replicate_of(draw())
cat(system.time(for (i in 1:300) replicate_of(draw()))[["elapsed"]] / 300)
