"""The base class of results whose representation is their `tidy()` table."""

import pandas as pd
import pyarrow as pa

from jaxreg.results.tables import Table


class Report:
    """A result that is displayed as its `tidy()` table."""

    def tidy(self) -> Table:
        """Return the result as a table."""
        raise NotImplementedError

    def __repr__(self) -> str:
        table = self.tidy()
        if isinstance(table, pa.Table):  # Arrow's repr lists the columns vertically
            table = table.to_pandas()
        if isinstance(table, pd.DataFrame):  # pandas' repr truncates the middle columns
            return table.to_string(index=False, max_rows=40, min_rows=20)
        return repr(table)
