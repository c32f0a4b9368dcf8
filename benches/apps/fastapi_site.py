"""An API that answers from a table of a million rows."""

import numpy
import pandas
from fastapi import FastAPI

app = FastAPI()
table = pandas.DataFrame(numpy.random.default_rng(0).random((1_000_000, 8)))


@app.get("/")
def first_row():
    return table.iloc[0].tolist()
