// MXNet hands over operator attributes as the text that Python printed. This reads them back.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <vector>

namespace roikit::mxnet {

// A view of one node's attributes. Each getter leaves `value` as it is and returns false when the
// attribute is absent or `None`, and throws std::invalid_argument when its text is malformed.
class Attributes {
 public:
  Attributes(const char* const* keys, const char* const* values, int count)
      : keys_(keys), values_(values), count_(count), was_read_(count) {}

  bool get(std::string_view key, int64_t& value) const;
  bool get(std::string_view key, double& value) const;
  bool get(std::string_view key, bool& value) const;
  // `(7, 7)`, `[7, 7]`, or `7` for both.
  bool get(std::string_view key, std::array<int64_t, 2>& value) const;
  // `(0.25, 0.125)`, `[0.25, 0.125]` or `(0.25,)`.
  bool get(std::string_view key, std::vector<double>& value) const;

  // The index of the attribute's text among `names`, and 0 when it is absent.
  int choice(std::string_view key, std::initializer_list<std::string_view> names) const;

  // Throws if there is a key that no getter has asked for. As with MXNet's own operators, one that
  // is spelt `__key__` is meant for MXNet.
  void refuse_unread() const;

  template <class T>
  T required(std::string_view key) const {
    T value{};
    if (!get(key, value)) missing(key);
    return value;
  }

  template <class T>
  T optional(std::string_view key, T fallback) const {
    get(key, fallback);
    return fallback;
  }

 private:
  template <class T>
  bool read(std::string_view key, T& value, std::optional<T> (*parse)(std::string_view),
            const char* expected) const;
  [[noreturn]] static void missing(std::string_view key);

  const char* const* keys_;
  const char* const* values_;
  int count_;
  mutable std::vector<bool> was_read_;
};

}  // namespace roikit::mxnet
