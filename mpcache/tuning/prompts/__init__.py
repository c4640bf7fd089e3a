"""The modules that VPT and E²VPT share."""
