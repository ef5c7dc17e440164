"""Random programs: `programs` writes them, `harness` runs them, and `campaign` does both many times."""
