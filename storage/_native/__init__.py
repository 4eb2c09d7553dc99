"""Our own format: the manifest, its HDF5 and Zarr layouts, and the files of a store."""
