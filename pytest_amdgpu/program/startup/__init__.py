"""This folder goes on the program's PYTHONPATH, so that each Python that it starts runs our `sitecustomize`."""
