/* Takes the place of DirectML, whose shaders would need a GPU. The identity and cast operators, of which torch-directml
   makes its copies, move data; every other operator computes nothing. Debian has no DirectML.h, so the few numbers
   and structures needed are repeated here. */
#include <string.h>

#include "d3d12_objects.h"

enum { OPERATOR_IDENTITY = 1, OPERATOR_CAST = 61, BINDING_BUFFER = 1, MAX_RANK = 8 };
enum { FEATURE_DATA_TYPE_SUPPORT = 0, FEATURE_LEVEL_6_2 = 0x6200 };
enum { TYPE_FLOAT64 = 9 };
enum { CHILD_GET_DEVICE = 7 };

#define DATA_TYPES(X) \
    X(1, float) X(2, _Float16) X(3, uint32_t) X(4, uint16_t) X(5, uint8_t) X(6, int32_t) X(7, int16_t) X(8, int8_t) \
    X(9, double) X(10, uint64_t) X(11, int64_t)
#define BYTES(number, type) [number] = sizeof(type),
#define LOAD(number, type) case number: value = *(const type *)input; break;
#define STORE(number, type) case number: *(type *)output = value; break;

static const size_t ELEMENT_BYTES[] = {DATA_TYPES(BYTES)};

static void convert(int from, const char *input, int to, char *output) {
    if (from == to) {
        memmove(output, input, ELEMENT_BYTES[to]);
        return;
    }
    long double value = 0;
    switch (from) { DATA_TYPES(LOAD) }
    switch (to) { DATA_TYPES(STORE) }
}

/* DirectML describes operators, tensors and bindings alike: a type, and a structure that depends on it. */
typedef struct {
    int type;
    const void *desc;
} Tagged;

typedef struct {
    int data_type, flags;
    uint32_t rank;
    const uint32_t *sizes, *strides;
} TensorDesc;

typedef struct {
    const Tagged *input, *output;
} IdentityDesc;

typedef struct {
    Buffer *buffer;
    uint64_t offset, size;
} BufferBinding;

typedef struct {
    uint32_t descriptor_count;
    uint64_t temporary_bytes, persistent_bytes;
} BindingProperties;

/* Serves as operator, compiled operator and initializer. */
typedef struct {
    Object object;
    bool is_identity;
    int input_type, output_type;
    uint32_t rank, sizes[MAX_RANK], input_strides[MAX_RANK], output_strides[MAX_RANK];
} Operator;

typedef struct {
    Object object;
    char *input, *output;
} BindingTable;

static BindingProperties binding_properties(Operator *self) { return (BindingProperties){.descriptor_count = 1}; }

static Methods operator_methods = {[CHILD_GET_DEVICE] = com_get_parent, [8] = binding_properties};

static void read_strides(const TensorDesc *tensor, uint32_t *strides) {
    uint32_t packed = 1;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        strides[axis] = tensor->strides ? tensor->strides[axis] : packed;
        packed *= tensor->sizes[axis];
    }
}

static HRESULT describe_identity(Operator *operator, const IdentityDesc *identity) {
    const TensorDesc *input = identity->input->desc, *output = identity->output->desc;
    if (input->rank > MAX_RANK || input->rank != output->rank) return E_INVALIDARG;
    operator->is_identity = true;
    operator->input_type = input->data_type;
    operator->output_type = output->data_type;
    operator->rank = output->rank;
    memcpy(operator->sizes, output->sizes, output->rank * sizeof *output->sizes);
    read_strides(input, operator->input_strides);
    read_strides(output, operator->output_strides);
    return S_OK;
}

static HRESULT create_operator(Object *self, const Tagged *desc, REFIID iid, void **out) {
    *out = com_new(sizeof(Operator), operator_methods, self);
    return desc->type == OPERATOR_IDENTITY || desc->type == OPERATOR_CAST ? describe_identity(*out, desc->desc) : S_OK;
}

static HRESULT compile_operator(Object *self, Object *operator, int flags, REFIID iid, void **out) {
    return com_query_interface(operator, iid, out);
}

static HRESULT compile_graph(Object *self, const void *graph, int flags, REFIID iid, void **out) {
    *out = com_new(sizeof(Operator), operator_methods, self);
    return S_OK;
}

static HRESULT create_initializer(Object *self, UINT count, Operator **operators, REFIID iid, void **out) {
    *out = com_new(sizeof(Operator), operator_methods, self);
    return S_OK;
}

static char *first_bound_address(UINT count, const Tagged *bindings) {
    if (count == 0 || !bindings || bindings->type != BINDING_BUFFER) return NULL;
    const BufferBinding *binding = bindings->desc;
    return binding->buffer ? binding->buffer->data + binding->offset : NULL;
}

static void bind_inputs(BindingTable *self, UINT count, const Tagged *bindings) {
    self->input = first_bound_address(count, bindings);
}

static void bind_outputs(BindingTable *self, UINT count, const Tagged *bindings) {
    self->output = first_bound_address(count, bindings);
}

static Methods binding_table_methods = {[CHILD_GET_DEVICE] = com_get_parent, [8] = bind_inputs, [9] = bind_outputs};

static HRESULT create_binding_table(Object *self, const void *desc, REFIID iid, void **out) {
    *out = com_new(sizeof(BindingTable), binding_table_methods, self);
    return S_OK;
}

static void copy_from_axis(const Operator *identity, uint32_t axis, const char *input, char *output) {
    if (axis == identity->rank) {
        convert(identity->input_type, input, identity->output_type, output);
        return;
    }
    for (uint32_t index = 0; index < identity->sizes[axis]; index++) {
        copy_from_axis(identity, axis + 1, input, output);
        input += identity->input_strides[axis] * ELEMENT_BYTES[identity->input_type];
        output += identity->output_strides[axis] * ELEMENT_BYTES[identity->output_type];
    }
}

static void record_dispatch(Object *self, Object *command_list, Operator *operator, BindingTable *bindings) {
    if (operator->is_identity && bindings->input && bindings->output)
        copy_from_axis(operator, 0, bindings->input, bindings->output);
}

static Methods recorder_methods = {[CHILD_GET_DEVICE] = com_get_parent, [8] = record_dispatch};

static HRESULT create_recorder(Object *self, REFIID iid, void **out) {
    *out = com_new(sizeof(Object), recorder_methods, self);
    return S_OK;
}

/* There are two features: whether a data type is supported, and the highest feature level. */
static HRESULT check_feature_support(Object *self, int feature, UINT query_size, const int *query, UINT answer_size,
                                     int *answer) {
    if (feature == FEATURE_DATA_TYPE_SUPPORT)
        *answer = *query != TYPE_FLOAT64 || machine()->has_float64;
    else
        *answer = FEATURE_LEVEL_6_2;
    return S_OK;
}

static Methods device_methods = {
    [7] = check_feature_support,
    [8] = create_operator,
    [9] = compile_operator,
    [10] = create_initializer,
    [11] = create_recorder,
    [12] = create_binding_table,
    [16] = com_get_parent, /* GetParentDevice */
    [17] = compile_graph,
};

static HRESULT create_device(Device *parent, void **out) {
    *out = com_new(sizeof(Object), device_methods, parent);
    return S_OK;
}

/* These two hide the wheel's own, because the plugin names libd3d12.so before libdirectml.so. One must not call the
   other: from inside this library the names resolve to the wheel's. */
HRESULT DMLCreateDevice(Device *parent, int flags, REFIID iid, void **out) { return create_device(parent, out); }

HRESULT DMLCreateDevice1(Device *parent, int flags, int minimum_level, REFIID iid, void **out) {
    return create_device(parent, out);
}
