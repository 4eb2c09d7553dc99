"""Our own format: the manifest, its HDF5 and Zarr layouts, and the files of a store.

Other packages reach a layout through `layouts` and `protocol`, and never by its name.
"""
