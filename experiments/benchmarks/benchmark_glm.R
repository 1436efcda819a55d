# The peers of benchmark_glm.py. Usage: Rscript benchmark_glm.R TASK FAMILY FILE. Prints the seconds that the task took.
args <- commandArgs(trailingOnly = TRUE)
family <- args[2]
distribution <- match.fun(family)()
data <- read.csv(args[3])
seconds <- function(work) system.time(work)[["elapsed"]]

branch_and_bound <- function(parallel) seconds(BranchGLM::VariableSelection(
  y ~ ., data = data, family = family, link = if (family == "binomial") "logit" else "log", metric = "BIC",
  type = "switch branch and bound", parallel = parallel, nthreads = 2, showprogress = FALSE
))

tasks <- list(
  BranchGLM = function() min(branch_and_bound(FALSE), branch_and_bound(TRUE)),
  BranchGLM_two_threads = function() branch_and_bound(TRUE),
  bas.glm = function() seconds(BAS::bas.glm(
    y ~ ., data = data, family = distribution, betaprior = BAS::bic.prior(nrow(data)),
    method = "deterministic", n.models = 2^(ncol(data) - 1), laplace = TRUE
  )),
  step = function() seconds(step(glm(y ~ ., family, data), k = log(nrow(data)), trace = 0))
)
suppressMessages(library(switch(args[1], bas.glm = "BAS", step = "stats", "BranchGLM"), character.only = TRUE))
cat(tasks[[args[1]]]())
