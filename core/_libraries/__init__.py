"""What we rely on in other libraries, and how to tell their faults from those of the data.

Each `*_private` module holds all our calls of one library that are private or differ among its
releases. Each `*_types` module describes a library's objects to the type checker. Other packages
may use every module but `lookup`.
"""
