# Writes generated-rows.csv, and generated.csv: what R makes of formulas from a seeded grammar.
# Run it in this folder: Rscript generated.R [formulas of each kind]. The stored output is R 4.2's.
#
# For each formula it stores the columns of model.matrix, and the coefficients of model.response on
# them, which are right only if both are. A formula that R refuses, or that gives no intercept, no
# other column or collinear ones, has none.
suppressMessages({library(quantreg); library(splines)})
count <- as.integer(c(commandArgs(TRUE), 300)[1])
set.seed(1)

n <- 240
positive <- function() round(runif(n, 1, 4), 3)
rows <- data.frame(
  post = positive(), pre = positive(), x = positive(), z = positive(), wt.1 = positive(),
  a = sample(c("p", "q", "r"), n, TRUE), b = sample(c("u", "v"), n, TRUE),
  g = sample(c("k", "m"), n, TRUE)
)
weight <- positive()  # unequal, so that each fit is unique
write.csv(cbind(rows, weight), "generated-rows.csv", row.names = FALSE, quote = FALSE)

pick <- function(choices, prob = NULL) choices[sample.int(length(choices), 1, prob = prob)]
columns <- c("x", "z", "wt.1", "a", "b", "g")
functions <- c(
  "log(x)", "log(wt.1)", "log10(z)", "log2(x + 1)", "log1p(z)", "exp(x/2)", "sqrt(z)", "I(x^2)",
  "I(z^3)", "I((wt.1 - 2)^2/10)", "I(z^-1)", "ns(wt.1, knots = 2, Boundary.knots = c(1, 4))",
  "splines::ns(z, knots = c(2, 3), Boundary.knots = c(1.5, 3.5))"
)
variable <- function() pick(if (runif(1) < 0.75) columns else functions)
left <- function() pick(c(
  "post", "log(post)", "sqrt(post)", "log10(post + 1)", "log1p(post)", "post^2", "post/10",
  "post - 1", "post - pre", "I(post - pre)", "pre - post", "post/pre", "log(post/pre)",
  "log(post) - log(pre)", "100 * (post - pre)/pre", "(pre + post)/2", "-post^2 + pre",
  "post - pre - x", "post - (pre - x)", "post/pre/z", "post/pre^2", "post * pre", "2^post - pre"
), c(8, rep(1, 22)))

# Anything that the grammar allows. A power is only of a sum, since age^2 is read as the square.
any_terms <- function(depth) {
  if (depth == 0 || runif(1) < 0.15) return(pick(c(variable(), "1", "0", "."), c(30, 2, 1, 1)))
  inner <- function() any_terms(depth - 1)
  switch(pick(1:4, c(14, 4, 1.5, 1.5)),
    paste0(inner(), pick(c(" + ", " - ", " * ", ":", "/", " %in% "), c(7, 2, 3, 3, 1, 1)), inner()),
    paste0("(", inner(), " + ", inner(), ")"),
    paste0(pick(c("-", "+")), inner()),
    paste0("(", inner(), " + ", inner(), ")^", pick(2:3))
  )
}

# What people write.
ordinary_terms <- function() {
  v <- sample(c(sample(columns, 4), pick(functions), "pre"))
  v <- ifelse(v %in% c("a", "b", "g") & runif(6) < 0.2, paste0("factor(", v, ")"), v)
  shape <- pick(c(
    "A", "A + B", "A + B + C + D", "A * B", "A * B + C", "A + B + A:B", "A * (B + C)", "A * B * C",
    "(A + B + C)^2", "(A + B + C)^2 - A:B", "A * B * C - A:B:C", "A/B", "A + B %in% A", "1 + A + B",
    "A + A:B + C", ".", ". - x", ". - a - z", ". + I(x^2)", ". + a:x", ".^2", "(. - a)^2", "b * ."
  ))
  for (j in 1:4) shape <- gsub(paste0("\\b", LETTERS[j], "\\b(?!\\.)"), v[j], shape, perl = TRUE)
  shape
}

result <- function(text, kind) {
  found <- data.frame(kind, formula = text, columns = "", coefficients = "")
  frame <- tryCatch(model.frame(as.formula(text), rows), error = function(e) NULL)
  if (is.null(frame) || !attr(terms(frame), "intercept")) return(found)
  X <- suppressWarnings(model.matrix(terms(frame), frame))
  if (ncol(X) > 45) return(NULL)
  if (ncol(X) < 2 || qr(X, tol = 1e-10)$rank < ncol(X)) return(found)
  if (kappa(scale(X[, -1]), exact = TRUE) > 1e4) return(NULL)
  fit <- rq.wfit(X, as.numeric(model.response(frame)), 0.4, weights = weight)
  names <- gsub(", knots.*?\\)\\)", ")", colnames(X)[-1], perl = TRUE)
  found$columns <- paste(gsub(" |splines::", "", names), collapse = " ")
  found$coefficients <- paste(signif(fit$coefficients, 5), collapse = " ")
  found
}

reported <- c(
  "post - pre ~ a", "post - pre ~ a + pre", "log(post) - log(pre) ~ x", "post ~ a*b - a:bb",
  "post ~ x - -z", "post ~ 1*x", "post ~ x*1", "post ~ a:(1 + x)", "post ~ . - xx",
  "post ~ x - 1 + 1", "post ~ x - 0", "post ~ x - (z - 1)", "post ~ x + -a*b",
  "post ~ (b + log(z))^2:(x + b) + a + x", "post ~ (a + b * x)^2"
)
drawn <- function(terms) unique(replicate(count, paste(left(), "~", terms())))
table <- c(
  lapply(reported, result, "any"),
  lapply(drawn(ordinary_terms), result, "ordinary"),
  lapply(drawn(function() any_terms(pick(2:3))), result, "any")
)
write.csv(do.call(rbind, table), "generated.csv", row.names = FALSE)
