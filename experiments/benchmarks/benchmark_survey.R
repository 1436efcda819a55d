# Usage: benchmark_survey.R JOB FILE. Prints the seconds that JOB takes, and then its first estimate and standard error.
# FILE has the responses y, y2 and y3, the weight w, the columns psu and domain, and the auxiliaries x1, x2, ...
suppressMessages(library(survey))
args <- commandArgs(trailingOnly = TRUE)
data <- read.csv(args[2])
auxiliaries <- grep("^x", names(data), value = TRUE)

# The check that clusters nest within strata is optional, and on a large table it takes most of the time.
stratified <- function() svydesign(~1, strata = ~domain, weights = ~w, data = data, check.strata = FALSE)
clustered <- function() svydesign(~psu, weights = ~w, data = data, check.strata = FALSE)
calibrated <- function(design, ...) {
  calibrate(design, reformulate(auxiliaries), c(10 * nrow(data), rep(0, length(auxiliaries))), ...)
}

# One call on a column for each cell is several times quicker than svyby.
cells <- function(responses) {
  inside <- outer(data$domain, sort(unique(data$domain)), "==")
  do.call(cbind, lapply(data[responses], function(y) y * inside))
}

jobs <- list(
  plain = function() svytotal(~y, stratified()),
  stratified = function() svytotal(~y, calibrated(stratified())),
  total = function() svytotal(~y, calibrated(clustered())),
  raking = function() svytotal(~y, calibrated(clustered(), calfun = "raking")),
  table = function() svytotal(cells(c("y", "y2", "y3")), calibrated(clustered())),
  jackknife = function() {
    replicates <- as.svrepdesign(clustered(), "JK1", mse = TRUE, compress = FALSE)
    svytotal(cells("y"), calibrated(replicates, compress = FALSE))
  }
)

# A first call loads packages. Beside the jackknife's own time, that is nothing.
if (args[1] != "jackknife") invisible(jobs[[args[1]]]())
times <- c()
while (sum(times) < 1.5) {
  started <- Sys.time()
  found <- jobs[[args[1]]]()
  times <- c(times, as.numeric(Sys.time() - started, units = "secs"))
}
cat(format(c(median(times), coef(found)[1], SE(found)[1]), digits = 12))
