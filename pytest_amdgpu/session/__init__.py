"""What runs inside pytest once a device or a suite is wanted. An idle run imports none of it."""
