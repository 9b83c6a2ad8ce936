"""`outrider bench`: its tasks, their measurement, and the verdict."""
