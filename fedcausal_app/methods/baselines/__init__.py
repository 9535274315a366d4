"""Published methods to compare with, by family. Each class cites its paper."""
