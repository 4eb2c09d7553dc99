/* The passes as Python functions, which _passes.pyi describes. It keeps to the stable ABI. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "passes.h"

/* For less work than this, getting the GIL back would take longer than the work. */
enum { BRIEF_BYTES = 1 << 16, MOST_SORTED = 2048 };
#define UNLOCKED(bytes, call) do { \
    PyThreadState *state = (bytes) > BRIEF_BYTES ? PyEval_SaveThread() : NULL; \
    call; \
    if (state) PyEval_RestoreThread(state); \
} while (0)

static PyObject *refuse(Py_buffer *values) {
    PyBuffer_Release(values);
    PyErr_SetString(PyExc_ValueError, "the buffer does not have a size that this pass takes");
    return NULL;
}

static PyObject *choose(PyObject *module, PyObject *widest) {
    return PyUnicode_FromString(choose_loops(widest == Py_True));
}

static PyObject *spread(PyObject *module, PyObject *arguments) {
    Py_buffer values;
    int type;
    if (!PyArg_ParseTuple(arguments, "y*i", &values, &type)) return NULL;
    size_t size = type == FLOAT32 ? 4 : 2, n = (size_t)values.len / size;
    if ((size_t)values.len % size || n > MOST_VALUES) return refuse(&values);
    struct spread *x = malloc(sizeof *x);
    if (x) UNLOCKED(values.len, size == 4 ? spread_of_singles(values.buf, n, x) : spread_of_halves(values.buf, type, n, x));
    PyBuffer_Release(&values);
    if (!x) return PyErr_NoMemory();
    Py_ssize_t listed = (Py_ssize_t)x->used * 8;
    PyObject *squares = size == 4 ? PyFloat_FromDouble(x->squares) : PyBytes_FromStringAndSize((char *)x->exact_squares, SUM_BYTES);
    PyObject *result = Py_BuildValue(
        "LLLddy#Ny#y#", (long long)x->nan, (long long)x->inf, (long long)x->zeros, x->low, x->high,
        x->total, (Py_ssize_t)SUM_BYTES, squares, x->starts, listed, x->counts, listed);
    free(x);
    return result;
}

static PyObject *patterns(PyObject *module, PyObject *argument) {
    Py_buffer values;
    if (PyObject_GetBuffer(argument, &values, PyBUF_SIMPLE)) return NULL;
    if (values.len % 2 || values.len / 2 > MOST_VALUES) return refuse(&values);
    PyObject *counts = PyBytes_FromStringAndSize(NULL, 4 << 16);
    if (counts) {
        uint32_t *table = memset(PyBytes_AsString(counts), 0, 4 << 16);
        UNLOCKED(values.len, count_patterns(values.buf, (size_t)values.len / 2, table));
    }
    PyBuffer_Release(&values);
    return counts;
}

static PyObject *gap(PyObject *module, PyObject *arguments) {
    Py_buffer a, b;
    int types[2];
    struct gap x = {0};
    if (!PyArg_ParseTuple(arguments, "y*iy*idd", &a, types, &b, types + 1, &x.atol, &x.rtol)) return NULL;
    Py_ssize_t n = a.len / (types[0] == FLOAT32 ? 4 : 2);
    int fits = n == b.len / (types[1] == FLOAT32 ? 4 : 2);
    if (fits) UNLOCKED(a.len, gap_between(a.buf, types[0], b.buf, types[1], (size_t)n, &x));
    PyBuffer_Release(&b);
    if (!fits) return refuse(&a);
    PyBuffer_Release(&a);
    if (!isfinite(x.aa + x.bb)) Py_RETURN_NONE;
    return Py_BuildValue("LLddddd", (long long)x.unequal, (long long)x.differing, x.largest, x.aa, x.bb, x.ab, x.dd);
}

static PyObject *as_record(const struct histogram *x) {
    PyObject *counts = PyList_New(x->bins);
    for (int i = 0; counts && i < x->bins; i++) {
        PyObject *count = PyLong_FromLongLong(x->counts[i]);
        if (!count || PyList_SetItem(counts, i, count)) Py_CLEAR(counts);
    }
    return Py_BuildValue("LiNLL", (long long)x->first, x->power, counts, (long long)x->below, (long long)x->above);
}

static PyObject *histogram(PyObject *module, PyObject *arguments) {
    Py_buffer starts, ranks;
    struct sketch of;
    struct histogram x;
    if (!PyArg_ParseTuple(arguments, "y*z*ii", &starts, &ranks, &of.bits, &of.finest)) return NULL;
    of.starts = starts.buf, of.ranks = ranks.buf, of.n = (size_t)starts.len / 8;
    int fits = of.n && (!ranks.buf || ranks.len == starts.len) && ((uintptr_t)starts.buf | (uintptr_t)ranks.buf) % _Alignof(double) == 0;
    int done = fits && histogram_of(&of, &x);
    PyBuffer_Release(&ranks);
    if (!fits) return refuse(&starts);
    PyBuffer_Release(&starts);
    return done ? as_record(&x) : Py_NewRef(Py_None);
}

static PyObject *figures(PyObject *module, PyObject *argument) {
    Py_buffer values;
    double wide[MOST_SORTED];
    struct figures x;
    if (PyObject_GetBuffer(argument, &values, PyBUF_SIMPLE)) return NULL;
    Py_ssize_t size = values.itemsize, n = size == 4 || size == 8 ? values.len / size : -1;
    if (n < 0 || n > MOST_SORTED) return refuse(&values);
    if (size == 8) memcpy(wide, values.buf, (size_t)n * 8);
    for (Py_ssize_t i = 0; size == 4 && i < n; i++) {
        float narrow;
        wide[i] = *(float *)memcpy(&narrow, (char *)values.buf + 4 * i, 4);
    }
    PyBuffer_Release(&values);
    if (!figures_of(wide, (size_t)n, &x)) Py_RETURN_NONE;
    return Py_BuildValue(
        "LLLdddddN", (long long)x.nan, (long long)x.inf, (long long)x.zeros, x.low, x.high, x.mean, x.std,
        x.l2, as_record(&x.histogram));
}

static PyObject *joined(PyObject *module, PyObject *arguments) {
    Py_buffer values, weights;
    Py_ssize_t most;
    struct joining how;
    if (!PyArg_ParseTuple(arguments, "y*z*nii", &values, &weights, &most, &how.shift, &how.most_shift)) return NULL;
    how.starts = values.buf, how.counts = weights.buf, how.n = (size_t)values.len / 8, how.most_buckets = (size_t)most;
    int fits = how.n && (!weights.buf || weights.len == values.len);
    fits &= 0 <= how.shift && how.shift <= how.most_shift && how.most_shift < 64;
    double *starts = fits ? malloc(16 * how.n) : NULL;
    int64_t *counts = starts ? (int64_t *)(starts + how.n) : NULL;
    Py_ssize_t length = starts ? 8 * (Py_ssize_t)join_buckets(&how, starts, counts) : 0;
    PyBuffer_Release(&weights);
    if (!fits) return refuse(&values);
    PyBuffer_Release(&values);
    PyObject *result = starts ? Py_BuildValue("y#y#i", starts, length, counts, length, how.shift) : PyErr_NoMemory();
    free(starts);
    return result;
}

static PyObject *pooled(PyObject *module, PyObject *arguments) {
    Py_buffer values;
    Py_ssize_t width, by[2], skipped[2];
    if (!PyArg_ParseTuple(arguments, "y*n(nn)(nn)", &values, &width, by, by + 1, skipped, skipped + 1)) return NULL;
    if (width < 1 || width > values.len / 4 || values.len % (4 * width)) return refuse(&values);
    struct pooling how = {.shape = {(size_t)(values.len / 4 / width), (size_t)width}};
    for (int i = 0; i < 2; i++) {
        if (skipped[i] < 0 || skipped[i] >= by[i]) return refuse(&values);
        how.by[i] = (size_t)by[i], how.skipped[i] = (size_t)skipped[i];
        how.cells[i] = (how.skipped[i] + how.shape[i] - 1) / how.by[i] + 1;
    }
    size_t length = 24 * how.cells[0] * how.cells[1];
    double *tables = malloc(length);
    int done = 0;
    if (tables) UNLOCKED(values.len, done = pool(values.buf, &how, tables));
    PyBuffer_Release(&values);
    PyObject *result = done ? PyBytes_FromStringAndSize((char *)tables, (Py_ssize_t)length) : PyErr_NoMemory();
    free(tables);
    return result;
}

static PyMethodDef methods[] = {
    {"choose", choose, METH_O, NULL},
    {"spread", spread, METH_VARARGS, NULL},
    {"patterns", patterns, METH_O, NULL},
    {"gap", gap, METH_VARARGS, NULL},
    {"histogram", histogram, METH_VARARGS, NULL},
    {"figures", figures, METH_O, NULL},
    {"joined", joined, METH_VARARGS, NULL},
    {"pooled", pooled, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_passes", .m_methods = methods};

PyMODINIT_FUNC PyInit__passes(void) { return PyModuleDef_Init(&definition); }
