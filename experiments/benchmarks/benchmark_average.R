# Usage: benchmark_average.R JOB FILE, where FILE's first column is the response y.
# Prints the seconds that JOB took and then, for BMS, its inclusion probabilities.
args <- commandArgs(trailingOnly = TRUE)
data <- read.csv(args[2])

bas <- function() system.time(
  BAS::bas.lm(y ~ ., data, prior = "g-prior", alpha = nrow(data), method = "deterministic", n.models = 2^(ncol(data) - 1))
)[["elapsed"]]

# BMS is quickest when it keeps no list of the best models.
bms <- function() {
  seconds <- system.time(fit <- BMS::bms(
    data, burn = 20000, iter = 200000, g = "UIP", mprior = "random", nmodel = 0, user.int = FALSE
  ))[["elapsed"]]
  c(seconds, coef(fit, order.by.pip = FALSE)[, "PIP"])
}

cat(match.fun(args[1])())
