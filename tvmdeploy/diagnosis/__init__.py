"""Checking the whole chain from this installation to a device, for `tvmdeploy doctor`."""
