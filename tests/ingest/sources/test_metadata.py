"""What a file says of its own numbers counts, as it does for xarray and pandas."""

import json

import h5netcdf
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import xarray as xr
from pyarrow import parquet

import shardwin as sw
from tests.ingest.helpers import ingested, nanoseconds, refusal, warned, write

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

WRITERS = {
    "classic.nc": lambda data, name: data.to_netcdf(name, engine="scipy"),
    "four.nc": lambda data, name: data.to_netcdf(name, engine="h5netcdf"),
    "two.zarr": lambda data, name: data.to_zarr(name, zarr_format=2, consolidated=False),
    "three.zarr": lambda data, name: data.to_zarr(name, zarr_format=3, consolidated=False),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("time", [None, "time"])
def test_as_xarray_reads_it(here, name, time):
    values = np.array([2, np.nan, 4.5, np.nan, -6, 8])
    encodings = {
        "a_fill": {"_FillValue": -9999.0, "dtype": "f4"},
        "b_missing": {"missing_value": -999.9, "_FillValue": None, "dtype": "f4"},
        "c_packed": {"_FillValue": -32768, "dtype": "i2", "scale_factor": 0.01, "add_offset": 10.0},
        "d_whole": {"_FillValue": -1, "dtype": "i4"},
    }
    times = pd.date_range("2031-05-06 07:00", periods=6, freq="10min")
    data = xr.Dataset(
        {key: ("time", values, {}, encoding) for key, encoding in encodings.items()}, {"time": times}
    )
    WRITERS[name](data, name)
    with xr.open_dataset(name, **{"engine": "zarr", "consolidated": False} if "zarr" in name else {}) as file:
        expected = file.to_dataframe()
    got = ingested(name, "s", time=time)
    assert sorted(got.columns) == list(encodings) and got.time.tolist() == nanoseconds(times)
    np.testing.assert_array_equal(got.x, expected[got.columns])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("transpose", [False, True])
def test_time_as_the_second_dimension(here, name, transpose):
    x = np.arange(9.0).reshape(3, 3)
    times = pd.date_range("2031-05-06", periods=3)
    WRITERS[name](xr.Dataset({"v": (("site", "day"), x.T)}, {"day": times}), name)
    got = ingested(name, "s", transpose=transpose)
    assert (got.x.tolist(), got.time.tolist()) == (x.tolist(), nanoseconds(times))


def netcdf(name, values, **attributes):
    """A variable as it is stored, which xarray must not encode."""
    if name == "classic.nc":
        file = scipy.io.netcdf_file(name, "w")
        file.createDimension("n", len(values))
        variable = file.createVariable("v", values.dtype, ("n",))
        variable[:] = values
        variable._attributes.update(attributes)
    else:
        file = h5netcdf.File(name, "w")
        file.dimensions["n"] = len(values)
        file.create_variable("v", ("n",), data=values).attrs.update(attributes)
    file.close()
    return name


@pytest.mark.parametrize("name", ["classic.nc", "four.nc"])
@pytest.mark.parametrize(
    ("stored", "dtype", "attributes", "expected"),
    [
        ([1, -999, 61], "f4", {"valid_range": np.array([-50, 60], "f4")}, [1, None, None]),
        ([1, -9, 7], "i4", {"valid_min": np.int32(0)}, [1, None, 7]),
        ([0.1, 0.2], "f4", {"valid_max": np.float64(0.1)}, [0.1, None]),
        ([1, 9], "i2", {"valid_range": "0 to 5"}, [1, 9]),
        ([2, 9], "i2", {"scale_factor": 0.5, "valid_range": np.array([0, 5], "i2")}, [1, None]),
        ([2, 9], "i2", {"add_offset": 300.0, "valid_range": np.array([150, 305], "f4")}, [302, None]),
        ([2, 9000], "i2", {"scale_factor": 0.01, "valid_range": np.array([0, 5000], "f4")}, [0.02, None]),
        ([-56, -2], "i1", {"_Unsigned": "true", "valid_range": np.array([0, -6], "i1")}, [200, None]),
        ([2, -32767], "i2", {"scale_factor": 0.5}, [1, None]),
        ([2, -32767], "i2", {}, [2, None]),
        ([2, -32767], "i2", {"missing_value": np.int16(2)}, [None, None]),
        ([2, -127], "i1", {}, [2, -127]),
    ],
)
def test_valid_ranges_and_default_fills(here, name, stored, dtype, attributes, expected):
    got = ingested(netcdf(name, np.array(stored, dtype), **attributes), "s")
    np.testing.assert_allclose(got.x[:, 0], np.array(expected, float), 1e-6)


def test_whole_numbers_without_a_fill_stay_whole(here):
    assert ingested(netcdf("classic.nc", np.array([1, 2], "i2"), valid_min=0), "s").x.dtype == np.int16


@pytest.mark.parametrize("name", WRITERS)
def test_auxiliary_coordinates_are_no_features(here, name):
    times = pd.date_range("2031-05-06", periods=3)
    coordinates = {"when": ("obs", times), "lat": ("obs", [1.0, 2, 3]), "depth": ("z", [5.0, 6])}
    WRITERS[name](xr.Dataset({"v": (("z", "obs"), np.arange(6.0).reshape(2, 3))}, coordinates), name)
    got = ingested(name, "s")
    assert (got.x.tolist(), got.time.tolist()) == ([[0, 3], [1, 4], [2, 5]], nanoseconds(times))
    assert ingested(name, "2", features=["v", "lat"]).columns == ["v.0", "v.1", "lat"]


def test_the_fill_value_of_hdf5_itself(here):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("v", data=[1.0, -999, 3], fillvalue=-999)
        file.create_dataset("w", data=[1.0, 2, 3], fillvalue=-999)
    warned("'v' holds -999.0", "a.h5", "1")
    np.testing.assert_array_equal(ingested("a.h5", "2", missing=-999).x[:, 0], [1, np.nan, 3])
    assert ingested("a.h5", "3", drop="v").rows == [3]


def test_times_are_no_feature_unseen(here):
    warned("name it in --time", with_units("a.h5", "days since 2000-01-01", [1, 2]), "s")


def with_units(name, units, times, **attributes):
    with h5py.File(name, "w") as file:
        file["v"] = np.ones(len(times))
        file["time"] = times
        file["time"].attrs.update(attributes, units=units)
    return name


@pytest.mark.parametrize(
    "units",
    [
        "minutes since 2031-05-06 07:00:00",
        "days since 1900-1-1",
        "Seconds since 1970-01-01T00:00:00Z",
        "hours since 2031-05-06 07:00:00 +09:00",
        "milliseconds since 2031-05-06 07:00:00.5",
    ],
)
def test_units_of_time(here, units):
    counts = [0, 1.5, 20_000]
    expected = xr.decode_cf(xr.Dataset({"t": ("row", counts, {"units": units})}))["t"].to_numpy()
    assert ingested(with_units("a.h5", units, counts), "s", time="time").time.tolist() == nanoseconds(
        expected
    )


def test_an_epoch_in_the_julian_calendar(here):
    got = ingested(with_units("a.h5", "hours since 1-1-1 00:00:0.0", [17067072.0]), "s", time="time")
    assert got.time.tolist() == nanoseconds(["1948-01-01"])


@pytest.mark.parametrize(
    ("units", "calendar"), [("months since 2000-01-01", "standard"), ("days since 2000-01-01", "noleap")]
)
def test_times_that_are_no_real_dates_stay_numbers(here, units, calendar):
    path = with_units("a.h5", units, [0, 70], calendar=calendar)
    assert warned("stay plain numbers", path, "s", time="time").time.tolist() == [0, 70]


def test_a_store_of_plain_times_and_coordinates_takes_appends(here):
    np.savez("a.npz", time=[0.0, 1.0], v=[1.0, 1.0])
    xr.Dataset(
        {"v": ("time", [3.0])}, {"time": ("time", [7.0], {"units": "days since 2000-01-01"})}
    ).to_netcdf("b.nc")
    ingested("a.npz", "features")
    assert ingested("b.nc", "features").x[-1].tolist() == [7, 3]
    ingested("a.npz", "times", time="time")
    assert warned("The store's times are plain numbers", "b.nc", "times").time.tolist() == [0, 1, 7]


def test_a_zone_that_only_pandas_metadata_has(here):
    when = pd.date_range("2031-07-01 12:00", periods=6, freq="h", tz="Asia/Tokyo")
    table = pa.Table.from_pandas(pd.DataFrame({"when": when, "v": np.arange(6.0)}), preserve_index=False)
    schema = table.schema.set(0, pa.field("when", pa.timestamp("us", "UTC")))
    with parquet.ParquetWriter("a.parquet", schema, store_schema=False) as writer:
        writer.write_table(table.cast(schema))
        writer.add_key_value_metadata({"pandas": json.dumps(table.schema.pandas_metadata)})
    assert ingested("a.parquet", "s", time="when").schema.time.zone == "Asia/Tokyo"
    assert sw.open("s").select(stop="2031-07-01 14:00").rows == 2


def test_an_index_that_is_stored_as_its_ends(here):
    pd.DataFrame({"v": 1.0}, pd.RangeIndex(10, 40, 10, name="t")).to_parquet("a.parquet")
    assert ingested("a.parquet", "1", time="t").time.tolist() == [10, 20, 30]
    assert ingested("a.parquet", "2").columns == ["v"]


def test_units_that_differ_between_files(here):
    write(here / "raw/1.csv", "heat,load\n°C,kW\n1,2\n")
    write(here / "raw/2.csv", "heat,load\n°F,kW\n1,2\n")
    warned("The unit of 'heat' is '°C' in 1.csv and '°F' in 2.csv", "raw", "s")


def test_a_scale_that_is_no_number(here):
    with h5py.File("a.h5", "w") as file:
        file["v"] = np.ones(3)
        file["v"].attrs["scale_factor"] = "see the manual"
    assert "scale or offset that is no number" in refusal("a.h5", "s")
