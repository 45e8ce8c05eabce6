# Reads a table of doubles, then fits it once for each line of input, and prints the estimates.
args <- commandArgs(trailingOnly = TRUE)
columns <- strsplit(args[2], ",")[[1]]
values <- readBin(args[1], "double", file.size(args[1]) / 8)
data <- setNames(as.data.frame(matrix(values, ncol = length(columns))), columns)
for (name in intersect(columns, c("worker", "firm", "year"))) data[[name]] <- as.integer(data[[name]])
fixest::setFixest_nthreads(0)
vcov <- if (nzchar(args[4])) as.formula(paste("~", args[4])) else "hetero"
estimate <- getExportedValue("fixest", args[5])
input <- file("stdin", "r")
cat("ready\n")
while (length(readLines(input, 1))) {
  fit <- estimate(as.formula(args[3]), data, vcov, fixef.rm = "none", lean = TRUE, notes = FALSE)
  cat(sprintf("%.17g", coef(fit)), "\n")
  flush(stdout())
}
