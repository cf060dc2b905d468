"""Side-by-side measurements. Each module here prints a table; docs/performance.md has them."""
