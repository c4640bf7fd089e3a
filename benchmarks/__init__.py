"""Speed and accuracy measurements. docs/performance.md has the method and the current figures."""
