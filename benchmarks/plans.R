# The pooled fits of the manual's two examples, with an intercept for each site.
# Reads pooled.csv and writes r.csv: each figure exact and jittered, with its standard error.
suppressMessages({library(quantreg); library(splines)})
options(warn = -1)
set.seed(1)
rows <- read.csv("pooled.csv", na.strings = "")
rows$site <- factor(rows$site)

# `figures` maps the slopes to what is compared, and `step` is the outcome's rounding.
pooled <- function(model, formula, data, quantiles, step, figures) {
  data <- data[table(data$site)[data$site] >= 25, ]  # at smaller sites the errors are singular
  frame <- model.frame(formula, droplevels(data))
  X <- model.matrix(formula, frame)
  y <- model.response(frame)
  map <- figures(frame, X)
  fit <- function(y, tau) rq.fit(X, y, tau, method = "fn")$coefficients
  do.call(rbind, lapply(quantiles, function(tau) {
    jitter <- function() y + step * (runif(length(y)) - 0.5)
    covariance <- summary(rq(jitter() ~ X - 1, tau, method = "fn"), se = "nid", covariance = TRUE)$cov
    data.frame(
      model = model, quantile = tau, term = rownames(map), exact = drop(map %*% fit(y, tau)),
      jittered = drop(map %*% rowMeans(replicate(if (step) 10 else 1, fit(jitter(), tau)))),
      error = sqrt(diag(map %*% covariance %*% t(map)))
    )
  }))
}

if (commandArgs(TRUE) == "stroke") {
  rows$conscious <- factor(rows$conscious, c("F", "D", "U"))
  rows$spline <- ns(rows$age, knots = c(65, 78), Boundary.knots = c(40, 92))
  slopes <- function(frame, X) {
    kept <- !grepl("^site|Intercept", colnames(X))
    map <- diag(ncol(X))[kept, , drop = FALSE]
    names <- gsub("(heparin|sex|conscious)([A-Z])", "\\1[\\2]", colnames(X)[kept])
    rownames(map) <- sub("spline([0-9])", "ns(age)[\\1]", names)
    map
  }
  one <- function(model, formula, data = rows) {
    pooled(model, formula, data, c(0.1, 0.5, 0.9), 10, slopes)
  }
  result <- rbind(
    one("crude", sbp ~ heparin + site),
    one("adjusted", sbp ~ heparin + sex + conscious + delay + spline + site),
    one("interaction", sbp ~ heparin * sex + conscious + delay + spline + site),
    one("elderly", sbp ~ heparin + sex + age + site, rows[rows$age >= 75, ])
  )
} else {
  formula <- log(BMI) ~ Sex * ns(Age, knots = c(6, 12, 20, 40), Boundary.knots = c(2, 80)) + site
  curves <- function(frame, X) {
    grid <- expand.grid(Age = 2:80, Sex = c("female", "male"), BMI = 1, site = rows$site[1])
    map <- model.matrix(formula, grid)
    sites <- grepl("^site", colnames(X))
    map[, sites] <- rep(colMeans(X[, sites]), each = nrow(map))
    rownames(map) <- paste(grid$Sex, grid$Age)
    map
  }
  result <- pooled("centiles", formula, rows, c(0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97), 0, curves)
}
write.csv(result, "r.csv", row.names = FALSE)
