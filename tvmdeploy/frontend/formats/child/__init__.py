"""The converters. Only the child process imports these modules, and with them the frameworks."""
