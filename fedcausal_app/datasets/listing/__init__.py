"""List labelled images from folders, label files and Python datasets. Nothing is decoded."""
