"""Small exports of linked tables."""

import numpy as np
from builders import read_site, write

import secondsite

FILES = {
    "site.toml": """at = 3
[columns]
id = "stay"
patient = "person"
start = "entered"
end = "left"
birth = "born"
label = "died"

[stays]
file = "icu"

[[joins]]
file = "admissions"
key = "admission"

[[joins]]
file = "people"
key = "mrn"
on = "person"
variables = { Sex = "sex" }

[[measurements]]
file = "monitor"
key = "stay"
time = "minute"
time_unit = "minutes"
exclude = { artefact = "yes" }
variables = { HR = "pulse", Temp = { C = "celsius" } }

[[measurements]]
file = "labs"
key = "mrn"
on = "person"
time = "taken"
lookback = "2h"
item = "code"
value = "result"
dictionary = { file = "codes", item = "code", variable = "name", unit = "unit" }
variables = { Temp = 7, Glucose = ["glucose, serum", 2] }

[units]
Glucose = "mg/dL"

[ranges]
HR = [20, 250]
""",
    "ICU.CSV": """stay,admission,person,entered,left
a,10,p,2024-03-01 08:00,2024-03-01 12:00
b,10,p,2024-03-01 13:00,2024-03-01 15:30
c,100000,q,2024-03-05 00:10,2024-03-05 04:10
""",
    "admissions.csv": "admission,died,days\n10.0,0,9\n1e+05,1,2\n30,0,1\n",
    "sub/people.csv": "mrn,born,sex\np,1954-03-01,F\nq,2004-03-05,M\n",
    "monitor.csv": """stay,minute,pulse,celsius,artefact
a,20,80,37,no
a,50,90,,no
a,55,999,,no
a,110,200,,yes
a,600,70,,no
b,30,60,,no
z,30,60,,no
""",
    "labs.csv": """mrn,taken,code,result
p,2024-03-01 05:00,1,300
p,2024-03-01 06:30,1,150
p,2024-03-01 07:30,2,5
p,2024-03-01 09:30,7,104
p,2024-03-01 11:30,1,120
p,2024-03-01 14:10,1,hemolysed
p,2024-03-01 14:10,9,4
""",
    "codes.csv": 'code,name,unit\n1,"Glucose, serum",mg/dL\n2,BZ,mmol/L\n7,Oral,F\n9,K,mmol/L\n',
}


def hospital(folder, *changes):
    """Write the files, each change being a file's name, some of its text, and what replaces it."""
    files = dict(FILES)
    for name, old, new in changes:
        assert old in files[name]
        files[name] = files[name].replace(old, new, 1)
    for name, text in files.items():
        write(folder / name, text)
    return folder


def measured(stays, name):
    """Each value of a variable, by stay and hour."""
    values = stays.column(stays.variables.index(name))
    rows = np.flatnonzero(~np.isnan(values))
    ids = stays.ids.gather(stays.stay_of_row[rows])
    return dict(zip(zip(ids, stays.time[rows], strict=True), values[rows].tolist(), strict=True))


def one_table(folder, rows, stays="a,p,2024-10-27 08:00,2024-10-27 14:00", table=(), **more):
    """Read a long table whose columns are id, patient, date, time, item and value."""
    write(folder / "units.csv", f"id,patient,start,end\n{stays}\n")
    write(folder / "rows.csv", f"id,patient,date,time,item,value\n{rows}\n")
    long = {"file": "rows", "key": "id", "time": "time", "item": "item", "value": "value"}
    settings = {"stays": {"file": "units"}, "measurements": [long | dict(table)]} | more
    return read_site(secondsite.describe_site(folder, **settings)).data
