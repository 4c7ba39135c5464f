"""One-line regressions of torch 2.13: the file, the line, what it becomes, and who notices.

The last is a class of the zoo and a selector, so that the test need not run every cell.
"""

WRAPPER, STORAGE, PARAMETER = "StockWrapper", "StockStorageTensor", "StockParameter"
PLAIN = "torch:Tensor"
TENSOR, UTILS, DISPATCH = "torch._tensor", "torch._utils", "torch.utils._python_dispatch"
PARAMETERS, MODULES = "torch.nn.parameter", "torch.nn.modules.module"

# fmt: off
REGRESSIONS = {
    # Copying
    "a deep copy shares the dict": (TENSOR, "deepcopy(self.__dict__, memo)", "dict(self.__dict__)", STORAGE, "copy"),
    "a deep copy loses the slots": (TENSOR, "for slot in slots_to_save:", "for slot in ():", PLAIN, "copy"),
    "a deep copy shares the gradient": (TENSOR, "self.grad.__deepcopy__(memo)", "self.grad", STORAGE, "copy"),
    "a deep copy loses its offset": (TENSOR, "new_storage, self.storage_offset(), self.size()", "new_storage, 0, self.size()", STORAGE, "copy"),
    # Pickling and rebuilding
    "a pickle loses the class": (TENSOR, "ret = ret.as_subclass(new_type)", "pass", STORAGE, "serialization"),
    "__getstate__ is not asked": (UTILS, "state = getstate_fn()", "state = object.__getstate__(obj)", STORAGE, "serialization"),
    "__setstate__ is not called": (TENSOR, "ret.__setstate__(state)", "pass", STORAGE, "serialization"),
    "slots are not restored": (UTILS, "if slots_state:", "if False:", WRAPPER, "serialization"),
    "a wrapper is rebuilt as float32": (UTILS, "strides=stride,\n        dtype=dtype,", "strides=stride,\n        dtype=None,", WRAPPER, "serialization.*reducer=torch*"),
    "capsules are pickled": (TENSOR, "self.__dict__.pop(key, None)", "pass", "WrapperTensorWithCustomSizes", "cache"),
    "a queue unwraps a Parameter": ("torch.multiprocessing.reductions", "if cls == torch.nn.parameter.Parameter:", "if False:", PLAIN, "serialization"),
    "an attribute that is None is dropped": (UTILS, "dict_state.items():\n            setattr(obj, k, v)", "dict_state.items():\n            v is None or setattr(obj, k, v)", PLAIN, "copy"),
    # Parameters
    "a Parameter is of every kind": (PARAMETERS, "if self is Parameter:", "if True:", PLAIN, "parameter"),
    "a wrapper is no Parameter": (PARAMETERS, "t._is_param = True", "pass", WRAPPER, "parameter"),
    "a Parameter's copy loses the class": (PARAMETERS, "result = type(self)(\n                self.data.clone", "result = Parameter(\n                self.data.clone", PARAMETER, "copy"),
    "a Parameter's copy shares the data": (PARAMETERS, "self.data.clone(memory_format=torch.preserve_format)", "self.data", PARAMETER, "copy"),
    "a Parameter's pickle loses the state": (PARAMETERS, "if not state:", "if True:", PLAIN, "parameter"),
    "a buffer is not marked": (PARAMETERS, "        t._is_buffer = True", "        pass", WRAPPER, "module"),
    # Modules
    "a wrapper is converted through .data": (MODULES, "or is_traceable_wrapper_subclass(param_applied)", "or False", "SubclassWithTensorFactory", "module"),
    "a buffer is not converted": (MODULES, "self._buffers[key] = fn(buf)", "pass", WRAPPER, "module"),
    "a state dict is not detached": (MODULES, "param if keep_vars else param.detach()", "param", PARAMETER, "module"),
    "module_load copies nothing": (TENSOR, "return self.copy_(other).detach()", "return self.detach()", STORAGE, "module"),
    "module_load assigns nothing": (TENSOR, "return other.detach()", "return self.detach()", STORAGE, "module"),
    "a swap leaves the dicts": ("torch.utils", 'swap_attr("__dict__")', "pass", WRAPPER, "module"),
    "a swap leaves the slots": ("torch.utils", "swap_attr(slot)", "pass", PLAIN, "module"),
    "module_load copies where it should assign": (TENSOR, "return other.detach()", "return self.copy_(other).detach()", PLAIN, "module"),
    "a state dict copies buffers": (MODULES, "else buf.detach()", "else buf.detach().clone()", PLAIN, "module"),
    "assigning thaws a weight": (MODULES, "  input_param.requires_grad_(param.requires_grad)", "  pass", PLAIN, "module"),
    # Hooks
    "a gradient hook is not kept": (TENSOR, "self._backward_hooks[handle.id] = hook", "pass", PLAIN, "autograd"),
    "a hook is not removed": ("torch.utils.hooks", "del hooks_dict[self.id]", "pass", PLAIN, "autograd"),
    "a module's backward hook is ignored": (MODULES, "args = bw_hook.setup_input_hook(args)", "pass", STORAGE, "autograd"),
    "saved hooks stay disabled": ("torch.autograd.graph", "torch._C._autograd._saved_tensors_hooks_enable()", "pass", PLAIN, "hooks"),
    # Aliasing
    "no alias is corrected": (DISPATCH, "alias_non_inplace_storage(args[arg_idx], outs[return_idx])", "pass", WRAPPER, "aliasing"),
    "no part is an alias": (DISPATCH, "torch._functionalize_unsafe_set(r, arg)", "pass", WRAPPER, "aliasing"),
    "an in-place view is not followed": (DISPATCH, "if schema_info.is_inplace_view_op:", "if False:", WRAPPER, "aliasing"),
    "outputs change places": (DISPATCH, "in schema_info_outs_write_aliases", "in schema_info_outs_write_aliases[::-1]", PLAIN, "aliasing"),
    # Dispatch
    "a child is rewrapped as its parent": (TENSOR, "and not isinstance(ret, cls):", "and type(ret) is not cls:", PLAIN, "interop"),
    "no result is rewrapped": (TENSOR, "return _convert(ret, cls)", "return ret", STORAGE, "metadata"),
    "no tuple is rewrapped": (TENSOR, "if isinstance(ret, (tuple, list)):", "if False:", STORAGE, "metadata"),
    "no named tuple is rewrapped": (TENSOR, "if isinstance(ret, (tuple, list)):", "if type(ret) in (tuple, list):", STORAGE, "metadata"),
    "a gradient is rewrapped": (TENSOR, "if func in get_default_nowrap_functions():", "if False:", STORAGE, "autograd"),
    "a stranger's turn is taken": (TENSOR, "if not all(issubclass(cls, t) for t in types):", "if False:", STORAGE, "interop"),
    "a handler's refusal is a result": ("torch.overrides", "types, args, kwargs)\n\n        if result is not NotImplemented:", "types, args, kwargs)\n\n        if True:", PLAIN, "interop"),
    "a child class comes second": ("torch.overrides", "index = i\n", "pass\n", PLAIN, "interop"),
}
# fmt: on
