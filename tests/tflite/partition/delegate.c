/* A delegate that claims every node of one builtin op, and computes nothing. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct { int size, data[]; } Ints;
typedef struct { void *functions[5]; int32_t builtin_code; const char *name; int version; void *later[3]; } Registration;
typedef struct Context Context;
typedef struct Delegate Delegate;

struct Context {
  size_t tensor_count;
  int (*get_plan)(Context *, Ints **);
  void *unused[5];
  int (*get_node)(Context *, int, void **, Registration **);
  int (*replace_nodes)(Context *, Registration, const Ints *, Delegate *);
};

struct Delegate {
  intptr_t op;
  int (*prepare)(Context *, Delegate *);
  void *buffer_functions[3];
  int64_t flags;
  void *later[8];
};

static int prepare(Context *context, Delegate *self) {
  Ints *plan;
  if (context->get_plan(context, &plan)) return 1;
  Ints *claimed = calloc(plan->size + 1, sizeof(int));
  for (int i = 0; i < plan->size; i++) {
    void *node;
    Registration *registration;
    context->get_node(context, plan->data[i], &node, &registration);
    if (registration->builtin_code == self->op) claimed->data[claimed->size++] = plan->data[i];
  }
  int status = context->replace_nodes(context, (Registration){.name = "test"}, claimed, self);
  free(claimed);
  return status;
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void *report) {
  Delegate *self = calloc(1, sizeof *self);
  self->prepare = prepare;
  for (size_t i = 0; i < count; i++) {
    if (!strcmp(keys[i], "op")) self->op = atoi(values[i]);
    if (!strcmp(keys[i], "flags")) self->flags = atoi(values[i]);
  }
  return self;
}

void tflite_plugin_destroy_delegate(Delegate *self) { free(self); }
