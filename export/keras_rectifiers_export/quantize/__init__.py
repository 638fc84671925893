"""From a verified float32 file to an 8-bit one."""
