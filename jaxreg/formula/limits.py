"""Size limits that bound the time, memory and recursion depth of formula processing."""

MAX_CHARACTERS = 100_000
MAX_DEPTH = 150  # expression tree depth; each operator of a chain adds one level
MAX_PRODUCTS = 50_000  # terms after expanding operators such as *, before deduplication
MAX_CATEGORICAL = 8  # categorical factors per term
MAX_COLUMNS = 5000  # design matrix columns
MAX_BASIS_COLUMNS = 1000  # columns per poly() or bs() call


def check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"The text has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}. In a "
            "formula, . stands for all other columns."
        )


def make_depth_error() -> ValueError:
    return ValueError(
        f"An expression is nested or chained more than {MAX_DEPTH} deep. Compute part of it as a "
        "column, or parenthesize a long sum into shorter ones."
    )
