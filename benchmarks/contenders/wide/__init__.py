"""The contenders of `benchmarks.width`. Each `calls` gives its library's calls for a case, under jaxem's names."""
