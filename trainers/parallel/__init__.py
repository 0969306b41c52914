"""Each kind of parallelism has a module here, and meshes.py lays out their ranks."""
