#include "arguments.hpp"

#include <bit>

#include "support.hpp"
#include "tracing.hpp"

namespace warpfuse::python {
namespace {

constexpr int max_depth = 64;

void check_depth(int depth) {
  if (depth > max_depth) fail("tuples, lists and dicts are nested more than {} deep", max_depth);
}

bool is_container(nb::handle value) { return is_list_or_tuple(value) || PyDict_Check(value.ptr()); }

nb::object map_nest(nb::handle tree, const std::function<nb::object(nb::handle)>& replace,
                    int depth) {
  if (!is_container(tree)) return replace(tree);
  check_depth(depth);
  if (PyDict_Check(tree.ptr())) {
    // A copy keeps what a subclass holds besides its items.
    nb::object mapped = nb::dict();
    if (!PyDict_CheckExact(tree.ptr())) mapped = nb::module_::import_("copy").attr("copy")(tree);
    for (nb::handle key : tree) mapped[key] = map_nest(tree[key], replace, depth + 1);
    return mapped;
  }
  nb::list items;
  for (nb::handle item : tree) items.append(map_nest(item, replace, depth + 1));
  if (PyList_CheckExact(tree.ptr())) return items;
  if (PyTuple_CheckExact(tree.ptr())) return nb::tuple(items);
  return nb::getattr(tree.type(), "_make", tree.type())(items);  // named tuples have _make
}

}  // namespace

nb::object map_leaves(nb::handle tree, const std::function<nb::object(nb::handle)>& replace) {
  return map_nest(tree, replace, 0);
}

Arguments::Arguments(const nb::tuple& args, const nb::dict& kwargs, bool runs, bool constant_floats,
                     bool follows_autocast)
    : args_(args), kwargs_(kwargs), runs_(runs), constant_floats_(constant_floats) {
  key_.reserve(512);
  inputs.reserve(8);
  arrays.reserve(8);
  add_items(args, false, 1);
  if (!kwargs.empty()) add_items(kwargs, false, 1);
  if (!follows_autocast || !is_torch() || !library_->is_autocasting().is(Py_True)) return;
  if (const nb::object dtype = library_->adapter.attr("autocast_type")(first_array_);
      !dtype.is_none()) {
    autocast_ = to_dtype(dtype);
    add_key(Tag::number, static_cast<int>(*autocast_));
  }
}

void Arguments::add_key(Tag tag, std::uint64_t word) {
  key_ += static_cast<char>(tag);
  key_.append(reinterpret_cast<const char*>(&word), sizeof word);
}

void Arguments::add_text(Tag tag, nb::handle text) {
  const std::size_t length = PyUnicode_GET_LENGTH(text.ptr());
  const std::size_t width = PyUnicode_KIND(text.ptr());
  add_key(tag, length * 8 + width);
  key_.append(static_cast<const char*>(PyUnicode_DATA(text.ptr())), length * width);
}

void Arguments::add_object(nb::handle object) {
  add_key(Tag::object, reinterpret_cast<std::uintptr_t>(object.ptr()));
  objects.push_back(nb::borrow(object));
}

// Dict keys and slice bounds are constants: a float there reaches the function as it is.
void Arguments::add(nb::handle value, bool is_constant, int depth) {
  PyObject* object = value.ptr();
  if (PyLong_CheckExact(object)) {
    int overflow = 0;
    const std::int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow == 0 ? add_key(Tag::number, number) : add_text(Tag::big_number, nb::str(value));
  }
  if (PyUnicode_CheckExact(object)) return add_text(Tag::text, value);
  if (value.is_none() || PyBool_Check(object)) return add_object(value);
  if (is_container(value)) return add_items(value, is_constant, depth + 1);

  if (!is_constant && (library_of(value) != nullptr || nb::isinstance<Spec>(value))) {
    const ArrayView& array = add_input(value);
    add_key(Tag::array, array.shape.size() * 256 + static_cast<int>(array.dtype));
    key_.append(reinterpret_cast<const char*>(array.shape.data()), array.shape.size_bytes());
  } else if (PyFloat_Check(object)) {
    const double number = PyFloat_AS_DOUBLE(object);
    if (is_constant || constant_floats_) {
      return add_key(Tag::constant, std::bit_cast<std::uint64_t>(number));
    }
    add_key(Tag::scalar, 0);
    scalars.push_back(number);
  } else if (PySlice_Check(object) || PyRange_Check(object)) {
    check_depth(depth);
    add_object(value.type());
    for (const char* bound : {"start", "stop", "step"}) add(value.attr(bound), true, depth + 1);
  } else if (nb::isinstance<PyExpr>(value)) {
    fail("an Expr was used outside the function that traced it");
  } else if (const nb::object number = unwrap_scalar(value); !number.is(value)) {
    add(number, is_constant, depth);
  } else {
    add_object(value);
  }
}

void Arguments::add_items(nb::handle container, bool is_constant, int depth) {
  check_depth(depth);
  add_object(container.type());
  add_key(Tag::items, nb::len(container));
  if (PyTuple_CheckExact(container.ptr())) {
    for (nb::handle item : nb::borrow<nb::tuple>(container)) add(item, is_constant, depth);
  } else if (PyDict_Check(container.ptr())) {
    for (nb::handle key : container) {
      add(key, true, depth);
      add(container[key], is_constant, depth);
    }
  } else {
    for (nb::handle item : container) add(item, is_constant, depth);
  }
}

nb::object Arguments::parameters(Trace& trace) const {
  std::size_t next_input = 0;
  return map_leaves(nb::make_tuple(args_, kwargs_), [&](nb::handle leaf) {
    if (library_of(leaf) != nullptr || nb::isinstance<Spec>(leaf)) {
      const ArrayView& array = inputs.at(next_input++);
      return wrap(trace.input(spec({array.shape.begin(), array.shape.end()}, array.dtype)));
    }
    nb::object value = unwrap_scalar(leaf);
    return PyFloat_Check(value.ptr()) && !constant_floats_ ? wrap(trace.scalar()) : value;
  });
}

const ArrayView& Arguments::add_input(nb::handle array) {
  arrays.push_back(nb::borrow(array));
  return inputs.emplace_back(view(array, Use::read));
}

std::vector<bool> Arguments::tracked() const {
  const Library* torch = views_.requiring_gradients;
  if (torch == nullptr || !torch->is_grad_enabled().is(Py_True)) return {};
  std::vector<bool> wanted;
  for (const nb::object& array : arrays) {
    wanted.push_back(library_of(array) == torch && requires_grad(array));
  }
  return wanted;
}

ArrayView Arguments::view(nb::handle array, Use use) {
  const Library* library = library_of(array);
  if (library == nullptr) {
    if (!nb::isinstance<Spec>(array)) fail("expected an array, not {}", class_name(array));
    if (runs_) fail("a spec has no values: it stands in for an array in explain and precompile");
    ArrayView stand_in = ArrayView::of(*nb::inst_ptr<Spec>(array));
    stand_in.data = array.ptr();  // its identity, so that one spec can be both an input and out=
    return stand_in;
  }
  const ArrayView view = views_.of(array, *library, runs_ ? use : Use::inspect);
  if (library_ == nullptr) {
    library_ = library;
    first_array_ = nb::borrow(array);
    location_ = view.location.value_or(Location::cpu());
    is_meta_ = !view.location;
  }
  if (runs_ && is_meta_ == view.location.has_value()) {
    fail("the arrays of one call must lie on one device, not on both meta and {}",
         name(view.location.value_or(location_)));
  }
  // Each library orders its work and reuses its memory by a stream of its own.
  if (runs_ && library != library_ && view.location == location_ && !location_.is_cpu()) {
    fail("GPU arrays of {} and of {} cannot meet in one call: convert them with from_dlpack",
         library_->name, library->name);
  }
  return view;
}

}  // namespace warpfuse::python
