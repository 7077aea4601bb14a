"""One small adapter for each way of reaching a GPU. Importing an adapter imports no torch."""
