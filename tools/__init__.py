"""What only maintainers run: the updates of the package's data files. It is not in the wheel."""
