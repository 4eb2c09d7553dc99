"""Our own format: the manifest, its HDF5 and Zarr layouts, and the files of a store.

Other packages reach a layout through `layouts` and `protocol`, and never by its name. They describe
a checkpoint with `manifest` and `array_names`, move chunks with `chunk_codec` and `stored_array`,
and keep a store with `store_files`, `lineage`, `record_folder`, `record_file`, `inspection` and
`cache_file`. `per_process` holds the values that differ among the processes of a save. Other tools'
HDF5 files share the signature in `hdf5_offsets` and the checks in `hdf5_fallback`.
"""
