"""The fedquantile command."""
