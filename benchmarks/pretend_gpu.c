// A ggml backend for a GPU that has no memory and computes nothing. llama-fit-params only measures its buffers, so with
// this it shows how llama.cpp would divide a model of any size. Like a real GPU, it takes over the host's large batches.

#include <stdlib.h>

#include "ggml-backend-impl.h"

static struct ggml_backend_device device;
static struct ggml_backend_buffer_type buffer_type;
static struct ggml_backend_reg registration;
static ggml_guid guid = {1};

static const char *type_name(ggml_backend_buffer_type_t type) { return "GPU"; }
static const char *device_name(ggml_backend_dev_t dev) { return "GPU"; }
static const char *backend_name(ggml_backend_t backend) { return "GPU"; }
static const char *registered_name(ggml_backend_reg_t reg) { return "GPU"; }

static void *base(ggml_backend_buffer_t buffer) { return (void *)4096; }
static void clear(ggml_backend_buffer_t buffer, uint8_t value) {}
static size_t alignment(ggml_backend_buffer_type_t type) { return 128; }
static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    return ggml_backend_buffer_init(type, (struct ggml_backend_buffer_i){.get_base = base, .clear = clear}, NULL, size);
}

static void memory(ggml_backend_dev_t dev, size_t *free, size_t *total) { *free = *total = (size_t)1 << 42; }
static enum ggml_backend_dev_type kind(ggml_backend_dev_t dev) { return GGML_BACKEND_DEVICE_TYPE_GPU; }
static void describe(ggml_backend_dev_t dev, struct ggml_backend_dev_props *props) {
    props->name = props->description = "GPU";
    props->type = kind(dev);
    memory(dev, &props->memory_free, &props->memory_total);
}

static void stop(ggml_backend_t backend) { free(backend); }
static ggml_backend_t start(ggml_backend_dev_t dev, const char *params) {
    ggml_backend_t backend = malloc(sizeof *backend);
    *backend = (struct ggml_backend){.guid = &guid, .iface = {.get_name = backend_name, .free = stop}, .device = dev};
    return backend;
}

static ggml_backend_buffer_type_t own_type(ggml_backend_dev_t dev) { return &buffer_type; }
static bool reads(ggml_backend_dev_t dev, ggml_backend_buffer_type_t type) { return type == &buffer_type; }
static bool supports(ggml_backend_dev_t dev, const struct ggml_tensor *op) { return true; }
static bool takes_over(ggml_backend_dev_t dev, const struct ggml_tensor *op) {
    return op->op != GGML_OP_GET_ROWS && op->ne[op->op == GGML_OP_MUL_MAT_ID ? 2 : 1] >= 32;
}

static size_t count(ggml_backend_reg_t reg) { return 1; }
static ggml_backend_dev_t only_device(ggml_backend_reg_t reg, size_t index) { return &device; }

ggml_backend_reg_t ggml_backend_init(void) {
    buffer_type.iface = (struct ggml_backend_buffer_type_i){
        .get_name = type_name, .alloc_buffer = allocate, .get_alignment = alignment};
    buffer_type.device = &device;
    device.iface = (struct ggml_backend_device_i){
        .get_name = device_name, .get_description = device_name, .get_memory = memory, .get_type = kind,
        .get_props = describe, .init_backend = start, .get_buffer_type = own_type, .supports_op = supports,
        .supports_buft = reads, .offload_op = takes_over};
    device.reg = &registration;
    registration.api_version = GGML_BACKEND_API_VERSION;
    registration.iface = (struct ggml_backend_reg_i){
        .get_name = registered_name, .get_device_count = count, .get_device = only_device};
    return &registration;
}
