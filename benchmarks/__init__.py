"""Side-by-side measurements. docs/benchmarks.md gives the method and the results."""
