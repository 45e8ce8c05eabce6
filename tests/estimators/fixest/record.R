# Simulates panel.csv and records fixest's tables for it in expected.csv.
# Run `Rscript record.R` in this directory. The files in git are from fixest 0.14.2.
library(fixest)

set.seed(0)
n <- 200
panel <- data.frame(
  x = round(rnorm(n), 3), z = round(runif(n, 1, 3), 3), w = round(runif(n, 0.2, 3), 3),
  c = sample(c("a", "b", "c"), n, TRUE), firm = sample(0:14, n, TRUE), year = sample(1994:2003, n, TRUE)
)
panel$block <- panel$firm %/% 2
panel$y <- with(panel, round(1 + 2 * x - z + (c == "b") + firm / 5 + rnorm(n) * z, 3))
write.csv(panel, "panel.csv", row.names = FALSE, quote = FALSE)

covariances <- list(iid = "iid", HC1 = "hetero", firm = ~firm, block = ~block)
tables <- list()
for (sets in c("firm", "firm + year")) {
  for (errors in names(covariances)) {
    fit <- feols(
      as.formula(paste("y ~ x + z + c |", sets)), panel,
      weights = ~w, vcov = covariances[[errors]], fixef.tol = 1e-11
    )
    table <- cbind(as.data.frame(unclass(coeftable(fit))), confint(fit))
    names(table) <- c("estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high")
    term <- sub("^c(.)$", "c[T.\\1]", rownames(table))
    tables[[paste(sets, errors)]] <- cbind(sets, errors, term, table)
  }
}
write.csv(do.call(rbind, tables), "expected.csv", row.names = FALSE, quote = FALSE)
