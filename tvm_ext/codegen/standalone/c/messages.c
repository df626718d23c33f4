/* Error messages, without stdio. */

#include <stdarg.h>

static size_t put_text(tvm_ext_error *error, size_t at, const char *text) {
  while (*text && at + 1 < sizeof error->message) error->message[at++] = *text++;
  return at;
}

static size_t put_number(tvm_ext_error *error, size_t at, int64_t number) {
  char digits[21] = {0}, *first = digits + 20;
  uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;
  do *--first = (char)('0' + rest % 10);
  while (rest /= 10);
  if (number < 0) *--first = '-';
  return put_text(error, at, first);
}

static size_t put_shape(tvm_ext_error *error, size_t at, const tvm_ext_tensor *tensor) {
  at = put_text(error, at, "[");
  for (int axis = 0; axis < tensor->rank; axis++)
    at = put_number(error, put_text(error, at, axis ? ", " : ""), tensor->shape[axis]);
  return put_text(error, at, "]");
}

static size_t put_axes(tvm_ext_error *error, size_t at, const tvm_ext_port *port) {
  at = put_text(error, at, "[");
  for (int number = 0; number < port->rank; number++) {
    const tvm_ext_axis *axis = &port->axes[number];
    at = put_text(error, at, number ? ", " : "");
    if (axis->name) at = put_text(error, put_text(error, at, axis->name), " ");
    at = put_number(error, put_text(error, at, axis->extent < 0 ? "up to " : ""), axis->bound);
  }
  return put_text(error, at, "]");
}

/* In `format`, %s takes a string, %d an int64_t, %t a tensor's shape and %p a port's. */
static tvm_ext_status fail(tvm_ext_error *error, tvm_ext_status status, const char *format, ...) {
  if (!error) return status;
  size_t at = 0;
  va_list values;
  va_start(values, format);
  for (; *format; format++) {
    const char letter[2] = {*format, 0};
    switch (*format == '%' ? *++format : 0) {
      case 's': at = put_text(error, at, va_arg(values, const char *)); break;
      case 'd': at = put_number(error, at, va_arg(values, int64_t)); break;
      case 't': at = put_shape(error, at, va_arg(values, const tvm_ext_tensor *)); break;
      case 'p': at = put_axes(error, at, va_arg(values, const tvm_ext_port *)); break;
      default: at = put_text(error, at, letter);
    }
  }
  va_end(values);
  error->message[at] = 0;
  return status;
}
