"""One library a module, imported only by the process that times it.

Each function takes a `Task`, puts the data in the library's own format, and returns the call to time.
That call returns the fitted parameters under jaxem's names.
"""
