# Writes r_values.tsv: each expression's value in R, column by column. Run it from this directory.
library(splines)
exp10 <- function(x) 10^x
exp2 <- function(x) 2^x
data <- read.csv("r_data.csv", na.strings = "")
new_data <- transform(data, x = x * 1.7 - 1)
expressions <- c(
  sprintf("%s(u)", c(
    "abs", "sign", "sqrt", "exp", "exp2", "exp10", "expm1", "log", "log2", "log10", "log1p", "floor", "ceiling", "trunc",
    "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "atanh", "round", "I", "is.na",
    "is.finite", "as.numeric"
  )),
  "acosh(x + 1)", "log(x, 10)", "log(x, base = 3)", "log(x, k + 1)", "floor(log(1000 + 0 * x, 10))", "round(x, 1)",
  "as.integer(-x)", "pmin(x, a, 3)", "pmax(a, b)", "xor(a > 4, b > 4)", "x * pi", "cbind(x, k > 1)",
  "(a > 4) + (b > 4)", "(a > 4) - (b > 4)", "-(a > 4)", "(a > 4) * (b > 4) / 2", "a > 4 & b > 4", "a > 4 | b > 4",
  "!a > 4", "!(a > 4 | b > 4) & k == 1", "k == 1 | a > 4 & b > 4", "(a > 4 & b > 4) == 0", "(!a) + 1", "1 + !a > 4",
  "p | q", "p & !q", "p + q", "p == TRUE", "-x^2", "2^-k", "2^k^2", "2 * k %% 2", "(2 * k) %% 3", "-x %/% 2", "k == 2L",
  "a %in% c(1, 5)", "!a %in% c(1, 5)", "a %in% c(NA, 5)", "2 * k %in% 1:2", "(2 * k) %in% 1:2", "-k %in% -3:-2",
  "k %in% seq(1, 3, by = 2)", "g == 'b'", "'b' != g", "g %in% c('a', 'c')", "is.na(g)", "g == h", "k == '2'",
  "ifelse(is.na(a), 0, a)", "ifelse(k == 1, a, b)", "ifelse(a > 4, 1, 0)", "ifelse(k == 3, NA, x)",
  "ifelse(k == 1, g, 'c') == 'c'", "factor(k) == 2", "as.numeric(as.factor(k))",
  "cut(x, c(0, 2, 5)) == '(0,2]'", "cut(k, c(1, 2, 3), include.lowest = TRUE) == '[1,2]'",
  "cut(k, c(1, 2, Inf), right = FALSE, labels = c('low', 'high')) == 'high'",
  sprintf("x - %s(a, na.rm = TRUE)", c("mean", "median", "sum", "min", "max", "sd", "var")), "x > quantile(x, 0.75)",
  "rank(k) + a", "scale(a)", "scale(x, scale = FALSE)", "scale(x, center = 1, scale = 2)"
)
bases <- c(
  "poly(x, 3)", "poly(x, 2, raw = TRUE)", "bs(x)", "bs(x, df = 5)", "bs(x, knots = c(2, 4), degree = 2)",
  "bs(x, df = 5, intercept = TRUE)", "bs(x, df = 5, Boundary.knots = c(1, 7))", "ns(x)", "ns(x, 3)",
  "ns(x, df = 4, intercept = TRUE)", "ns(x, knots = c(2, 4), Boundary.knots = c(1, 7))",
  "ns(x, knots = quantile(x, c(0.3, 0.6)))"
)
evaluate <- function(text) suppressWarnings(eval(str2lang(text), data))
format_row <- function(kind, text, values) paste(kind, text, paste(signif(as.numeric(values), 12), collapse = " "), sep = "\t")
predict_basis <- function(text) {
  frame <- suppressWarnings(model.frame(reformulate(text), data))
  suppressWarnings(model.frame(terms(frame), new_data))[[1]]
}
writeLines(c(
  sapply(expressions, function(text) format_row("value", text, evaluate(text))),
  sapply(bases, function(text) format_row("basis", text, predict_basis(text)))
), "r_values.tsv")
