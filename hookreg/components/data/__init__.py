"""Built-in datasets, samplers and collate functions."""

from hookreg.components.data.digits import digits
from hookreg.components.data.idx import fashion_mnist
from hookreg.components.data.image_folder import image_folder
from hookreg.components.data.table import CsvFile
from hookreg.components.data.text import text

__all__ = ["CsvFile", "digits", "fashion_mnist", "image_folder", "text"]
