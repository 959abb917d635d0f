/* Decodes JPEGs, cropped and resized, straight into a batch, without the GIL.
 *
 * libjpeg-turbo decodes the rows and columns that a box needs, one row at a time. Pillow's
 * antialiased bilinear filter then runs down the columns and along the rows, in 16-bit integers, so
 * that every processor gives the same pixels. Turning and mirroring are only strides of the target.
 *
 * A file that is flawed or unusual is declined, never reported: Pillow decides what it holds.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <math.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jpeglib.h>

#if LIBJPEG_TURBO_VERSION_NUMBER < 2001000
#error "libjpeg-turbo 2.1 is needed: earlier ones have faults in skipping rows"
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum {
    PIXEL = 4,      /* A decoded pixel's bytes: red, green, blue and one that is unused. */
    MOST_TAPS = 60, /* Each tap may lose 1/256 of a level. Two passes must lose less than half. */
};

typedef enum { DECLINED, DONE, TOO_ROUGH } Outcome;

typedef struct {
    Py_buffer file;
    Py_buffer target;                /* Height, width, and one or three channels of bytes. */
    double left, top, right, bottom; /* The box, in pixels of the full size. */
    int factor;                      /* By which the decoder shrinks the image. */
    double most_roughness;           /* That the shrunk box may have. */
} Job;

/* Vectors. Lanes hold a group of pixels in 1/256 of a level, or their weights in 1/65536.
 *
 * `widen` reads a group of pixels, and `weigh` multiplies them by their weights. `narrow` adds up
 * the pixels within each of GROUP vectors, and writes the rounded sums as a group of pixels.
 * `shuffle` copies 16 bytes in the given order. */

#if defined(__AVX2__)
#include <immintrin.h>

enum { GROUP = 4 };
typedef uint16_t Lanes __attribute__((vector_size(32), aligned(2), may_alias));

static Lanes widen(const uint8_t *bytes) {
    return (Lanes)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)bytes)) << 8;
}
static Lanes weigh(Lanes levels, Lanes weights) {
    return (Lanes)_mm256_mulhi_epu16((__m256i)levels, (__m256i)weights);
}
static __m256i add_neighbours(Lanes a, Lanes b) {
    __m256i x = (__m256i)a, y = (__m256i)b;
    return _mm256_add_epi16(_mm256_unpacklo_epi64(x, y), _mm256_unpackhi_epi64(x, y));
}
static void narrow(uint8_t *bytes, const Lanes terms[GROUP]) {
    __m256i x = add_neighbours(terms[0], terms[1]), y = add_neighbours(terms[2], terms[3]);
    Lanes sums = (Lanes)_mm256_permute2x128_si256(x, y, 0x21) +
                 (Lanes)_mm256_blend_epi32(x, y, 0xF0);
    __m256i whole = (__m256i)((sums + 128) >> 8);
    __m128i low = _mm256_castsi256_si128(whole), high = _mm256_extracti128_si256(whole, 1);
    _mm_storeu_si128((void *)bytes, _mm_packus_epi16(low, high));
}
static void shuffle(uint8_t *to, const uint8_t *from, const uint8_t order[16]) {
    __m128i bytes = _mm_loadu_si128((const void *)from);
    _mm_storeu_si128((void *)to, _mm_shuffle_epi8(bytes, _mm_loadu_si128((const void *)order)));
}

#elif defined(__aarch64__) && defined(__ARM_NEON)
#include <arm_neon.h>

enum { GROUP = 2 };
typedef uint16x8_t Lanes __attribute__((aligned(2), may_alias));

static Lanes widen(const uint8_t *bytes) { return vshll_n_u8(vld1_u8(bytes), 8); }
static Lanes weigh(Lanes levels, Lanes weights) {
    uint32x4_t low = vmull_u16(vget_low_u16(levels), vget_low_u16(weights));
    return vshrn_high_n_u32(vshrn_n_u32(low, 16), vmull_high_u16(levels, weights), 16);
}
static void narrow(uint8_t *bytes, const Lanes terms[GROUP]) {
    Lanes sums = vcombine_u16(vget_low_u16(terms[0]), vget_low_u16(terms[1])) +
                 vcombine_u16(vget_high_u16(terms[0]), vget_high_u16(terms[1]));
    vst1_u8(bytes, vrshrn_n_u16(sums, 8));
}
static void shuffle(uint8_t *to, const uint8_t *from, const uint8_t order[16]) {
    vst1q_u8(to, vqtbl1q_u8(vld1q_u8(from), vld1q_u8(order)));
}

#else
#error "the kernel needs AVX2 or NEON"
#endif

enum { LANES = GROUP * PIXEL, BLOCK = 4 * LANES };

/* The filter */

typedef struct {
    int first, count;
} Span;

typedef struct {
    int taps;          /* A multiple of GROUP that no span's count exceeds. */
    Span *spans;       /* For each result, the source pixels that it blends, from `first`. */
    uint16_t *weights; /* For each result, `taps` weights, each repeated for a pixel's bytes. */
    int first, stop;   /* The source pixels that any span holds. */
} Filter;

/* Along one axis, makes `size` pixels of the stretch from `start` to `end` of `limit` pixels. */
static bool make_filter(Filter *filter, double start, double end, int limit, int size) {
    double ratio = (end - start) / size, reach = MAX(ratio, 1);
    int taps = filter->taps = GROUP * (int)ceil(2 * reach / GROUP);
    if (taps > MOST_TAPS) return false;
    /* Results are made in groups. Spare ones, whose weights are zero, fill up the last group. */
    filter->spans = calloc(size + GROUP, sizeof(Span));
    filter->weights = calloc(size + GROUP, taps * PIXEL * sizeof(uint16_t));
    if (!filter->spans || !filter->weights) return false;

    for (int i = 0; i < size; i++) {
        double centre = start + (i + 0.5) * ratio;
        int first = MAX((int)(centre - reach + 0.5), 0);
        int count = MIN(MIN((int)(centre + reach + 0.5), limit) - first, taps);
        if (i == 0) filter->first = first;
        filter->stop = first + count;
        filter->spans[i] = (Span){first - filter->first, count};

        /* Rounding the running total makes the weights add up exactly. */
        double totals[MOST_TAPS], total = 0;
        for (int k = 0; k < count; k++) totals[k] = total += reach - fabs(first + k + 0.5 - centre);
        uint16_t *weight = filter->weights + (size_t)i * taps * PIXEL;
        for (int k = 0, given = 0; k < count; k++) {
            int due = (int)(totals[k] * (UINT16_MAX / total) + 0.5);
            for (int c = 0; c < PIXEL; c++) *weight++ = due - given;
            given = due;
        }
    }
    return true;
}

/* Blends `count` rows into one. It works in whole blocks, so it may pass a row's end by one. */
static void filter_down(uint16_t *blend, const uint8_t **rows, const uint16_t *weights, int count,
                        size_t length) {
    Lanes spread[MOST_TAPS];
    for (int k = 0; k < count; k++) spread[k] = (Lanes){0} + weights[k * PIXEL];
    for (size_t at = 0; at < length; at += BLOCK) {
        Lanes sums[BLOCK / LANES] = {{0}};
        for (int k = 0; k < count; k++)
            for (int i = 0; i < BLOCK / LANES; i++)
                sums[i] += weigh(widen(rows[k] + at + i * LANES), spread[k]);
        for (int i = 0; i < BLOCK / LANES; i++) ((Lanes *)(blend + at))[i] = sums[i];
    }
}

/* Makes a group of results at a time, each from a group of taps at a time. */
static inline void filter_across(uint8_t *row, const uint16_t *blend, Filter filter, int taps,
                                 int size) {
    const Lanes *weights = (const Lanes *)filter.weights;
    for (int x = 0; x < size; x += GROUP) {
        Lanes terms[GROUP] = {{0}};
        for (int i = 0; i < GROUP; i++) {
            size_t offset = filter.spans[x + i].first;
            const Lanes *levels = (const Lanes *)(blend + offset * PIXEL);
            for (int k = 0; k < taps / GROUP; k++) terms[i] += weigh(levels[k], *weights++);
        }
        narrow(row + x * PIXEL, terms);
    }
}

/* The target */

/* The compiler vectorizes this loop. */
static void store_planes(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue,
                         const uint8_t *restrict row, Py_ssize_t width) {
    for (Py_ssize_t x = 0; x < width; x++, row += PIXEL)
        red[x] = row[0], green[x] = row[1], blue[x] = row[2];
}

/* `out` is the row's lowest address. A shuffle writes four bytes more than its four pixels. */
static void store_packed(uint8_t *out, const uint8_t *row, Py_ssize_t width, bool is_mirrored) {
    static const uint8_t forwards[16] = {0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14};
    static const uint8_t backwards[16] = {12, 13, 14, 8, 9, 10, 4, 5, 6, 0, 1, 2};
    Py_ssize_t x = 0;
    for (; 3 * x + 16 <= 3 * width; x += 4)
        if (is_mirrored) shuffle(out + 3 * x, row + (width - 4 - x) * PIXEL, backwards);
        else shuffle(out + 3 * x, row + x * PIXEL, forwards);
    for (; x < width; x++) memcpy(out + 3 * x, row + (is_mirrored ? width - 1 - x : x) * PIXEL, 3);
}

static void store(const Py_buffer *target, int y, const uint8_t *row) {
    uint8_t *out = (uint8_t *)target->buf + y * target->strides[0];
    Py_ssize_t width = target->shape[1], step = target->strides[1], plane = target->strides[2];
    if (target->shape[2] == 1) { /* These are Pillow's weights for mode L. A grey stays as it is. */
        for (Py_ssize_t x = 0; x < width; x++, row += PIXEL)
            out[x * step] = (row[0] * 19595 + row[1] * 38470 + row[2] * 7471 + 0x8000) >> 16;
    } else if (plane == 1 && (step == 3 || step == -3)) {
        store_packed(step > 0 ? out : out + (width - 1) * step, row, width, step < 0);
    } else if (step == 1) {
        store_planes(out, out + plane, out + 2 * plane, row, width);
    } else {
        for (Py_ssize_t x = 0; x < width; x++)
            for (int c = 0; c < 3; c++) out[x * step + c * plane] = row[x * PIXEL + c];
    }
}

/* Roughness, as `_roughness` in jpeg.py defines and explains it */

enum { ROUGHNESS_STRIDE = 13, SATURATED_WITHIN = 8, MOST_SATURATED_STEP = 2 };

typedef struct {
    int64_t count, squares, saturated;
} Steps;

static void add_steps(Steps *steps, const uint8_t *from, const uint8_t *to, int width, int stride) {
    Steps sums = *steps;
    for (int x = 0; x < width; x += stride, sums.count += 3) {
        int sum = 0, room = 255;
        for (int at = x * PIXEL; at < x * PIXEL + 3; at++) {
            int step = abs(to[at] - from[at]);
            sums.squares += step * step;
            sum += step;
            room = MIN(room, MIN(to[at], 255 - to[at]));
        }
        sums.saturated += room < SATURATED_WITHIN ? sum : 0;
    }
    *steps = sums;
}

static bool is_rougher(Steps steps, double most) {
    return steps.squares > most * most * steps.count ||
           steps.saturated > MOST_SATURATED_STEP * steps.count;
}

/* Decoded rows */

typedef struct {
    uint8_t *memory;
    size_t rows, stride;
} Ring;

static bool make_ring(Ring *ring, size_t rows, size_t width) {
    size_t stride = (width * PIXEL / BLOCK + 2) * BLOCK;
    *ring = (Ring){calloc(rows, stride), rows, stride};
    return ring->memory;
}

/* Rows are misaligned on purpose. The library writes an aligned row around the processor's cache,
 * which makes it several times slower to read. */
static uint8_t *row_of(Ring ring, int line) {
    return ring.memory + line % ring.rows * ring.stride + PIXEL;
}

/* One image */

typedef struct {
    struct jpeg_decompress_struct jpeg; /* It is first, so that a callback can find the rest. */
    struct jpeg_error_mgr errors;
    jmp_buf escape;
    Filter across, down;
    Ring ring;       /* The last rows that were decoded. */
    uint16_t *blend; /* Those rows, filtered down. */
    uint8_t *row;    /* One row of the result. */
} Decoder;

static void on_error(j_common_ptr jpeg) { longjmp(((Decoder *)jpeg)->escape, 1); }

static void on_message(j_common_ptr jpeg, int level) {
    if (level < 0) on_error(jpeg); /* It is a warning of corrupt data. */
}

static void on_reset(j_common_ptr jpeg) { (void)jpeg; }

/* Rows below the box are never decoded. So this finds what would make Pillow fail there: a file
 * that is cut off, or a marker in the scan other than a restart. */
static bool scan_ends_the_image(const struct jpeg_source_mgr *source) {
    const uint8_t *at = source->next_input_byte, *end = at + source->bytes_in_buffer;
    for (; end - at >= 2 && (at = memchr(at, 0xFF, end - at - 1)); at += 2)
        if (at[1] != 0 && (at[1] & ~7) != JPEG_RST0) return at[1] == JPEG_EOI;
    return false;
}

static bool is_usual(j_decompress_ptr jpeg) {
    for (int i = 0; i < jpeg->num_components; i++) {
        const jpeg_component_info *component = &jpeg->comp_info[i];
        if (MAX(component->h_samp_factor, component->v_samp_factor) > (i ? 1 : 2)) return false;
    }
    return (jpeg->jpeg_color_space == JCS_YCbCr || jpeg->jpeg_color_space == JCS_GRAYSCALE) &&
           (jpeg_has_multiple_scans(jpeg) || scan_ends_the_image(jpeg->src));
}

/* Versions of the library guess differently at what a progressive file's scans leave out. */
static bool lacks_scans(j_decompress_ptr jpeg) {
    for (int i = 0; jpeg->progressive_mode && i < jpeg->num_components; i++)
        for (int k = 0; k < DCTSIZE2; k++)
            if (jpeg->coef_bits[i][k]) return true;
    return false;
}

static Outcome copy_rows(Decoder *decoder, const Job *job) {
    if (!make_ring(&decoder->ring, 1, decoder->jpeg.output_width)) return DECLINED;
    uint8_t *decoded = row_of(decoder->ring, 0);
    for (int y = 0; y < job->target.shape[0]; y++) {
        jpeg_read_scanlines(&decoder->jpeg, &decoded, 1);
        store(&job->target, y, decoded);
    }
    return DONE;
}

static Outcome resize_rows(Decoder *decoder, const Job *job) {
    j_decompress_ptr jpeg = &decoder->jpeg;
    Filter *across = &decoder->across, *down = &decoder->down;
    int height = job->target.shape[0], width = job->target.shape[1], factor = job->factor;
    if (!make_filter(across, job->left / factor, job->right / factor, jpeg->output_width, width) ||
        !make_filter(down, job->top / factor, job->bottom / factor, jpeg->output_height, height))
        return DECLINED;

    /* Colour is interpolated from neighbours, which the crop must hold too. The library widens the
     * crop further, to the start of a block. */
    JDIMENSION crop_left = MAX(across->first - 3, 0);
    JDIMENSION crop_width = MIN(across->stop + 3, (int)jpeg->output_width) - crop_left;
    jpeg_crop_scanline(jpeg, &crop_left, &crop_width);
    jpeg_skip_scanlines(jpeg, down->first);

    int columns = across->stop - across->first;
    size_t margin = (across->first - crop_left) * PIXEL;
    if (!make_ring(&decoder->ring, down->taps, crop_width)) return DECLINED;
    decoder->blend = calloc(decoder->ring.stride + across->taps * PIXEL, sizeof(uint16_t));
    decoder->row = calloc(width + GROUP, PIXEL);
    if (!decoder->blend || !decoder->row) return DECLINED;

    Steps sideways = {0}, downwards = {0};
    const uint8_t *above = NULL;
    for (int y = 0, line = 0; y < height; y++) {
        Span span = down->spans[y];
        for (; line < span.first + span.count; line++) {
            uint8_t *decoded = row_of(decoder->ring, line);
            jpeg_read_scanlines(jpeg, &decoded, 1);
            if (factor == 1) continue;
            decoded += margin;
            if (above) add_steps(&downwards, above, decoded, columns, ROUGHNESS_STRIDE);
            if (line % ROUGHNESS_STRIDE == 0)
                add_steps(&sideways, decoded, decoded + PIXEL, columns - 1, 1);
            above = decoded;
        }
        /* To give up early spares most of a decode that would be thrown away. */
        double most = job->most_roughness;
        if (y >= height / 16 && (is_rougher(sideways, most) || is_rougher(downwards, most)))
            return TOO_ROUGH;

        const uint8_t *rows[MOST_TAPS];
        for (int k = 0; k < span.count; k++)
            rows[k] = row_of(decoder->ring, span.first + k) + margin;
        const uint16_t *weights = down->weights + (size_t)y * down->taps * PIXEL;
        filter_down(decoder->blend, rows, weights, span.count, columns * PIXEL);
        /* The usual number of taps is a constant here, for which the compiler unrolls the loop. */
        if (across->taps == 4) filter_across(decoder->row, decoder->blend, *across, 4, width);
        else filter_across(decoder->row, decoder->blend, *across, across->taps, width);
        store(&job->target, y, decoder->row);
    }
    return DONE;
}

static Outcome decode_image(Decoder *decoder, const Job *job) {
    j_decompress_ptr jpeg = &decoder->jpeg;
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, job->file.buf, job->file.len);
    jpeg_read_header(jpeg, TRUE);
    if (!is_usual(jpeg) || job->right > jpeg->image_width || job->bottom > jpeg->image_height)
        return DECLINED;
    jpeg->out_color_space = JCS_EXT_RGBX;
    jpeg->scale_denom = job->factor;
    jpeg_start_decompress(jpeg);
    if (lacks_scans(jpeg)) return DECLINED;
    bool is_copy = job->right - job->left == jpeg->image_width &&
                   job->bottom - job->top == jpeg->image_height && job->factor == 1 &&
                   job->target.shape[0] == jpeg->output_height &&
                   job->target.shape[1] == jpeg->output_width;
    return is_copy ? copy_rows(decoder, job) : resize_rows(decoder, job);
}

/* The decoder is the caller's, because `longjmp` may spoil this function's own variables. */
static Outcome decode_or_decline(Decoder *decoder, const Job *job) {
    if (setjmp(decoder->escape)) return DECLINED;
    return decode_image(decoder, job);
}

static Outcome run(const Job *job) {
    /* `jpeg_std_error` is avoided: it refers to `stderr` in a way that keeps Debian's static
     * library from being linked into a shared one. */
    Decoder decoder = {
        .jpeg.err = &decoder.errors,
        .errors = {.error_exit = on_error, .emit_message = on_message, .reset_error_mgr = on_reset},
    };
    Outcome outcome = decode_or_decline(&decoder, job);
    jpeg_destroy_decompress(&decoder.jpeg);
    free(decoder.across.spans);
    free(decoder.across.weights);
    free(decoder.down.spans);
    free(decoder.down.weights);
    free(decoder.ring.memory);
    free(decoder.blend);
    free(decoder.row);
    return outcome;
}

/* Python */

static bool parse(PyObject *item, Job *job) {
    PyObject *target;
    if (!PyArg_Parse(item, "(y*O(dddd)id)", &job->file, &target, &job->left, &job->top, &job->right,
                     &job->bottom, &job->factor, &job->most_roughness) ||
        PyObject_GetBuffer(target, &job->target, PyBUF_STRIDED) < 0)
        return false;
    const Py_ssize_t *shape = job->target.shape;
    if (job->target.ndim != 3 || job->target.itemsize != 1 || (shape[2] != 1 && shape[2] != 3) ||
        MIN(shape[0], shape[1]) < 1 || MAX(shape[0], shape[1]) > UINT16_MAX)
        PyErr_SetString(PyExc_ValueError, "a target is height by width by 1 or 3 bytes");
    else if (!(0 <= job->left && job->left <= job->right &&
               0 <= job->top && job->top <= job->bottom))
        PyErr_SetString(PyExc_ValueError, "a box is left, top, right and bottom");
    else if (job->factor != 1 && job->factor != 2 && job->factor != 4 && job->factor != 8)
        PyErr_SetString(PyExc_ValueError, "a factor is 1, 2, 4 or 8");
    return !PyErr_Occurred();
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *items) {
    Py_ssize_t count = PyList_Size(items), parsed = 0;
    if (count < 0) return NULL;
    Job *jobs = PyMem_Calloc(count, sizeof(Job));
    if (!jobs) return PyErr_NoMemory();
    while (parsed < count && parse(PyList_GetItem(items, parsed), &jobs[parsed])) parsed++;

    PyObject *outcomes = parsed == count ? PyBytes_FromStringAndSize(NULL, count) : NULL;
    if (outcomes) {
        char *outcome = PyBytes_AsString(outcomes);
        PyThreadState *thread = PyEval_SaveThread();
        for (Py_ssize_t i = 0; i < count; i++) outcome[i] = run(&jobs[i]);
        PyEval_RestoreThread(thread);
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        PyBuffer_Release(&jobs[i].file);
        PyBuffer_Release(&jobs[i].target);
    }
    PyMem_Free(jobs);
    return outcomes;
}

static PyMethodDef methods[] = {{"decode", decode, METH_O, "See kernel.pyi."}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "kernel", .m_methods = methods};

#if defined(__AVX2__)
/* This function alone must run on any x86-64 processor. */
__attribute__((target("no-avx"))) PyMODINIT_FUNC PyInit_kernel(void) {
    if (__builtin_cpu_supports("avx2")) return PyModuleDef_Init(&definition);
    return PyErr_Format(PyExc_ImportError, "the JPEG kernel needs a processor with AVX2");
}
#else
PyMODINIT_FUNC PyInit_kernel(void) { return PyModuleDef_Init(&definition); }
#endif
