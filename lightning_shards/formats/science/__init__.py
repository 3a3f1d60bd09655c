"""The formats that `Arrays` reads through their own libraries: HDF5, NetCDF, Zarr and safetensors."""
