"""Child processes that may die: how they are started and talked to, what their deaths mean, and the device lock."""
