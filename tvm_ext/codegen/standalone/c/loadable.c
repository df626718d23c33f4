/* For programs that load a library without knowing its model's name. Weak, since several models
 * may be linked together. */

__attribute__((weak)) const tvm_ext_model *tvm_ext_loaded_model(void) { return &model; }
