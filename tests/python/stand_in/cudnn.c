// The cuDNN calls that show what they were given, or refuse what cuDNN 8.1 does not take.
#include <stdlib.h>
#include <string.h>

enum { kSuccess = 0, kBadParam = 3, kNotSupported = 9 };
enum { kNHWC = 1, kDouble = 1, kMaxInferenceBatch = 65535 };

// Lengths and strides are in the order NCHW, whatever the order in memory.
typedef struct {
  int rank, lengths[8], strides[8];
} Tensor;
typedef struct {
  int dtype, format, lengths[4];
} Filter;
typedef struct {
  int pad[2], stride[2], dilate[2];
} Convolution;

#define DESCRIPTOR(Type) \
  int cudnnCreate##Type##Descriptor(Type** made) { return *made = calloc(1, sizeof(Type)), 0; }
DESCRIPTOR(Tensor)
DESCRIPTOR(Filter)
DESCRIPTOR(Convolution)

int cudnnSetTensor4dDescriptor(Tensor* tensor, int, int, int n, int c, int h, int w) {
  return *tensor = (Tensor){4, {n, c, h, w}}, 0;
}
int cudnnSetTensorNdDescriptor(Tensor* tensor, int, int rank, int* lengths, int* strides) {
  memcpy(tensor->lengths, lengths, rank * sizeof(int));
  memcpy(tensor->strides, strides, rank * sizeof(int));
  return tensor->rank = rank, 0;
}
int cudnnSetFilter4dDescriptor(Filter* filter, int dtype, int format, int k, int c, int h, int w) {
  return *filter = (Filter){dtype, format, {k, c, h, w}}, 0;
}
int cudnnSetConvolution2dDescriptor(Convolution* conv, int pad_h, int pad_w, int stride_h,
                                    int stride_w, int dilate_h, int dilate_w) {
  return *conv = (Convolution){{pad_h, pad_w}, {stride_h, stride_w}, {dilate_h, dilate_w}}, 0;
}

static int is_packed_nhwc(const Tensor* tensor) {
  return tensor->strides[1] == 1 && tensor->strides[3] == tensor->lengths[1];
}

// Of any pass of a convolution from x to y.
static int status(const Tensor* x, const Filter* w, const Convolution* conv, const Tensor* y) {
  if (x->rank != 4) return kSuccess;
  for (int axis = 0; axis < 2; ++axis) {
    const int span = (w->lengths[axis + 2] - 1) * conv->dilate[axis] + 1;
    const int room = x->lengths[axis + 2] + 2 * conv->pad[axis] - span;
    if (y->lengths[axis + 2] != room / conv->stride[axis] + 1) return kBadParam;
  }
  const int takes_nhwc = w->dtype != kDouble && is_packed_nhwc(x) && is_packed_nhwc(y);
  return w->format != kNHWC || takes_nhwc ? kSuccess : kNotSupported;
}

int cudnnBatchNormalizationForwardInference(void*, int, void*, void*, const Tensor* x) {
  return x->lengths[0] > kMaxInferenceBatch ? kNotSupported : kSuccess;
}

const char* cudnnGetErrorString(int code) {
  return code == kBadParam ? "CUDNN_STATUS_BAD_PARAM" : "CUDNN_STATUS_NOT_SUPPORTED";
}
size_t cudnnGetVersion(void) { return 8100; }

// These show which arrays they were given.
int cudnnPoolingForward(void*, void*, void*, void*, const float* x, void*, void*, float* y) {
  return y[0] = x[0] + 1, 0;
}
int cudnnPoolingBackward(void*, void*, void*, void*, const float* y, void*, const float* dy, void*,
                         const float* x, void*, void*, float* dx) {
  return dx[0] = x[0], dx[1] = y[0], dx[2] = dy[0], 0;
}

// One convolution algorithm of each kind, which needs no workspace.
#define ONE_ALGORITHM(name)                                                                     \
  int cudnnGetConvolution##name##AlgorithmMaxCount(void*, int* count) { return *count = 1, 0; } \
  int cudnnFindConvolution##name##Algorithm(void*, void*, void*, void*, void*, int, int* count, \
                                            void* found) {                                      \
    return *count = 1, memset(found, 0, 48), 0;                                                 \
  }                                                                                             \
  int cudnnGetConvolution##name##WorkspaceSize(void*, void*, void*, void*, void*, int,          \
                                               size_t* size) {                                  \
    return *size = 0, 0;                                                                        \
  }
// Each writes its two operands' first elements into its result. x, w and y say which is which.
#define SHOWS_OPERANDS(name, x, w, y)                                                          \
  ONE_ALGORITHM(name)                                                                          \
  int cudnnConvolution##name(void*, void*, void* first, const float* a, void* second,          \
                             const float* b, void* conv, int, void*, size_t, void*, void* out, \
                             float* result) {                                                  \
    return result[0] = a[0], result[1] = b[0], status(x, w, conv, y);                          \
  }
SHOWS_OPERANDS(Forward, first, second, out)
SHOWS_OPERANDS(BackwardData, out, first, second)
SHOWS_OPERANDS(BackwardFilter, first, out, second)
