/* The many small reads of a local shard, without the GIL: its headers, and its members' bytes.
 *
 * Both functions stop at whatever is unusual, and report nothing. Python then goes on from there:
 * `read_member` in _tar/header.py defines what a tar holds, and local.py notices a changed file.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

/* Headers. The names of their fields are those of POSIX. */

enum { BLOCK = 512, NAME = 0, SIZE = 124, CHKSUM = 148, TYPEFLAG = 156, MAGIC = 257, PREFIX = 345 };

enum {
    NARROWEST = 8 << 10, /* Enough to hold the small members between two large ones. */
    WIDEST = 128 << 10,  /* Little enough to stay in the processor's cache. */
    MOST_READS = 256,    /* A call must end soon, also on a slow disk, so that Ctrl-C is seen. */
    LARGEST_EXTENDED = 4 << 10,
};

typedef struct {
    const uint8_t *bytes;
    size_t length;
} Text;

typedef struct {
    int file, reads;
    int64_t start, stop; /* The part of the file that `bytes` holds. */
    uint8_t bytes[WIDEST];
} Window;

/* The bytes at this place of the file, or NULL. Reads grow for as long as headers lie close. */
static const uint8_t *bytes_at(Window *window, int64_t start, int64_t length) {
    if (start + length > window->stop) {
        int64_t width = start - window->stop < NARROWEST ? 2 * (window->stop - window->start) : 0;
        width = width < NARROWEST ? NARROWEST : width > WIDEST ? WIDEST : width;
        ssize_t count = pread(window->file, window->bytes, width, start);
        window->reads++, window->start = start, window->stop = start + count;
        if (count < length) return NULL;
    }
    return window->bytes + (start - window->start);
}

static int64_t padded(int64_t size) { return (size + BLOCK - 1) / BLOCK * BLOCK; }

/* Octal digits, and then only NULs and spaces. Any other field gives -1. */
static int64_t octal(const uint8_t *field, int length) {
    int64_t number = 0;
    int at = 0;
    for (; at < length && field[at] >= '0' && field[at] <= '7'; at++)
        number = 8 * number + field[at] - '0';
    for (; at < length; at++)
        if (field[at] && field[at] != ' ') return -1;
    return number;
}

/* The size that a block states, or -1 unless it is surely a header. */
static int64_t checked_size(const uint8_t *header) {
    if (!header) return -1;
    int sum = 8 * ' ';
    for (int at = 0; at < BLOCK; at++) sum += header[at];
    for (int at = CHKSUM; at < CHKSUM + 8; at++) sum -= header[at];
    return octal(header + CHKSUM, 8) == sum ? octal(header + SIZE, 12) : -1;
}

static Text string(const uint8_t *field, size_t length) {
    return (Text){field, strnlen((const char *)field, length)};
}

static bool starts_with(Text text, const char *start) {
    return text.length >= strlen(start) && !memcmp(text.bytes, start, strlen(start));
}

/* Finds the path among records `<length> <keyword>=<value>\n`. False if any is malformed, or
 * overrides the member's size, or marks it as sparse. */
static bool read_pax(Text rest, Text *path) {
    while (rest.length) {
        size_t length = 0, at = 0;
        for (; at < 7 && at < rest.length && rest.bytes[at] >= '0' && rest.bytes[at] <= '9'; at++)
            length = 10 * length + rest.bytes[at] - '0';
        if (length < at + 4 || length > rest.length || rest.bytes[at] != ' ' ||
            rest.bytes[length - 1] != '\n')
            return false;
        Text record = {rest.bytes + at + 1, length - at - 2};
        if (record.bytes[0] == '=' || !memchr(record.bytes, '=', record.length) ||
            starts_with(record, "size=") || starts_with(record, "GNU.sparse."))
            return false;
        if (starts_with(record, "path=")) *path = (Text){record.bytes + 5, record.length - 5};
        rest = (Text){rest.bytes + length, rest.length - length};
    }
    return true;
}

typedef struct {
    int64_t start, offset, size, is_directory, name_end;
} Member;

/* Reads the file or directory whose headers begin at `member->start`, and appends its name. */
static bool read_member(Window *window, Member *member, Py_buffer *names) {
    const uint8_t *header = bytes_at(window, member->start, BLOCK);
    int64_t size = checked_size(header), length = BLOCK;
    Text prefix = {header, 0}, name = {header, 0};
    if (size >= 0 && (header[TYPEFLAG] == 'x' || header[TYPEFLAG] == 'L')) {
        length += padded(size) + BLOCK;
        if (size > LARGEST_EXTENDED || !(header = bytes_at(window, member->start, length)))
            return false;
        /* The file may have changed between the two reads, so only these bytes count. */
        if (checked_size(header) != size) return false;
        Text extended = {header + BLOCK, size};
        while (extended.length && !extended.bytes[extended.length - 1]) extended.length--;
        if (header[TYPEFLAG] == 'L') name = extended;
        else if (!read_pax(extended, &name)) return false;
        size = checked_size(header += length - BLOCK);
    }
    if (size < 0) return false;
    bool is_directory = header[TYPEFLAG] == '5' && !size;
    if (!is_directory && header[TYPEFLAG] != '0' && header[TYPEFLAG]) return false;

    if (!name.length) {
        name = string(header + NAME, 100);
        if (!memcmp(header + MAGIC, "ustar", 6)) prefix = string(header + PREFIX, 155);
    }
    size_t before = prefix.length ? prefix.length + 1 : 0;
    int64_t end = member->name_end + before + name.length;
    if (end > names->len) return false;
    uint8_t *out = (uint8_t *)names->buf + member->name_end;
    if (before) memcpy(out, prefix.bytes, prefix.length), out[prefix.length] = '/';
    memcpy(out + before, name.bytes, name.length);
    *member = (Member){member->start, member->start + length, size, is_directory, end};
    return true;
}

static PyObject *walk(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int file;
    long long start;
    Py_buffer members, names;
    if (!PyArg_ParseTuple(arguments, "iLw*w*", &file, &start, &members, &names)) return NULL;
    Window *window = start >= 0 && start < INT64_MAX / 2 ? PyMem_Calloc(1, sizeof(Window)) : NULL;
    size_t count = 0;
    if (window) {
        PyThreadState *thread = PyEval_SaveThread();
        window->file = file;
        Member member = {.start = start};
        while (count < members.len / sizeof(Member) && window->reads < MOST_READS &&
               read_member(window, &member, &names)) {
            memcpy((char *)members.buf + count++ * sizeof(Member), &member, sizeof(Member));
            member.start = member.offset + padded(member.size);
        }
        PyEval_RestoreThread(thread);
    }
    PyMem_Free(window);
    PyBuffer_Release(&members);
    PyBuffer_Release(&names);
    return PyLong_FromSize_t(count);
}

/* Members' bytes */

enum { LARGEST_GAP = 12 << 10, BUFFERS_PER_CALL = 1024 };

typedef struct {
    int64_t start, size, place;
} Range;

/* One call fills the places of all ranges that lie close together. Their gaps go to `unwanted`. */
static bool read_ranges(int file, const Py_buffer *ranges, Py_buffer *target) {
    uint8_t unwanted[LARGEST_GAP];
    struct iovec buffers[BUFFERS_PER_CALL];
    int used = 0;
    int64_t first = 0, end = 0;
    for (size_t n = 0; n < ranges->len / sizeof(Range); n++) {
        Range range;
        memcpy(&range, (char *)ranges->buf + n * sizeof(Range), sizeof(Range));
        if (range.start < 0 || range.start > INT64_MAX / 2 || range.size < 0 || range.place < 0 ||
            range.size > target->len - range.place)
            return false;
        int64_t gap = range.start - end;
        if (used && used + 2 <= BUFFERS_PER_CALL && gap >= 0 && gap <= LARGEST_GAP) {
            buffers[used++] = (struct iovec){unwanted, gap};
        } else {
            if (used && preadv(file, buffers, used, first) != end - first) return false;
            used = 0, first = range.start;
        }
        buffers[used++] = (struct iovec){(char *)target->buf + range.place, range.size};
        end = range.start + range.size;
    }
    return !used || preadv(file, buffers, used, first) == end - first;
}

static PyObject *gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int file;
    Py_buffer ranges, target;
    if (!PyArg_ParseTuple(arguments, "iy*w*", &file, &ranges, &target)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool is_whole = read_ranges(file, &ranges, &target);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&ranges);
    PyBuffer_Release(&target);
    return PyBool_FromLong(is_whole);
}

static PyMethodDef methods[] = {
    {"walk", walk, METH_VARARGS, "See reads.pyi."},
    {"gather", gather, METH_VARARGS, "See reads.pyi."},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "reads", .m_methods = methods};

PyMODINIT_FUNC PyInit_reads(void) { return PyModuleDef_Init(&definition); }
