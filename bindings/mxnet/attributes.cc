#include "attributes.h"

#include <algorithm>
#include <charconv>
#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

namespace roikit::mxnet {
namespace {

std::string_view trim(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

std::optional<int64_t> parse_integer(std::string_view text) {
  text = trim(text);
  // Models saved from Python 2 hold long integers such as `7L`.
  if (!text.empty() && text.back() == 'L') text.remove_suffix(1);
  if (text.size() > 1 && text[0] == '+' && text[1] != '-') text.remove_prefix(1);
  int64_t value = 0;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return value;
}

std::optional<double> parse_real(std::string_view text) {
  if (!text.empty() && (text.back() == 'f' || text.back() == 'F')) text.remove_suffix(1);
  std::istringstream stream{std::string(text)};
  stream.imbue(std::locale::classic());  // The host's locale may write a decimal comma.
  double value = 0;
  if (!(stream >> std::noskipws >> value) || !stream.eof()) return std::nullopt;
  return value;
}

std::optional<bool> parse_flag(std::string_view text) {
  std::string lower(text);
  std::transform(lower.begin(), lower.end(), lower.begin(),
                 [](char letter) { return std::tolower(letter, std::locale::classic()); });
  if (lower == "true" || lower == "1") return true;
  if (lower == "false" || lower == "0") return false;
  return std::nullopt;
}

// A Python tuple or list that is not empty.
template <class T, std::optional<T> (*parse)(std::string_view)>
std::optional<std::vector<T>> parse_list(std::string_view text) {
  if (text.size() < 2) return std::nullopt;
  const char open = text.front(), close = text.back();
  if (!(open == '(' && close == ')') && !(open == '[' && close == ']')) return std::nullopt;
  text = trim(text.substr(1, text.size() - 2));
  std::vector<T> values;
  do {
    const size_t comma = text.find(',');
    const auto value = parse(trim(text.substr(0, comma)));
    if (!value) return std::nullopt;
    values.push_back(*value);
    text.remove_prefix(comma == std::string_view::npos ? text.size() : comma + 1);
  } while (!text.empty());
  return values;
}

std::optional<std::array<int64_t, 2>> parse_pair(std::string_view text) {
  if (const auto both = parse_integer(text)) return std::array<int64_t, 2>{*both, *both};
  const auto sides = parse_list<int64_t, parse_integer>(text);
  if (!sides || sides->size() != 2) return std::nullopt;
  return std::array<int64_t, 2>{sides->front(), sides->back()};
}

}  // namespace

template <class T>
bool Attributes::read(std::string_view key, T& value, std::optional<T> (*parse)(std::string_view),
                      const char* expected) const {
  for (int i = 0; i < count_; ++i) {
    if (key != keys_[i]) continue;
    was_read_[i] = true;
    const std::string_view text = trim(values_[i]);
    if (text == "None") return false;
    const std::optional<T> parsed = parse(text);
    if (!parsed) {
      throw std::invalid_argument(std::string(key) + ": expected " + expected + ", got '" +
                                  values_[i] + "'");
    }
    value = *parsed;
    return true;
  }
  return false;
}

bool Attributes::get(std::string_view key, int64_t& value) const {
  return read(key, value, parse_integer, "an integer");
}

bool Attributes::get(std::string_view key, double& value) const {
  return read(key, value, parse_real, "a finite number");
}

bool Attributes::get(std::string_view key, bool& value) const {
  return read(key, value, parse_flag, "True or False");
}

bool Attributes::get(std::string_view key, std::array<int64_t, 2>& value) const {
  return read(key, value, parse_pair, "an integer or a pair such as (7, 7)");
}

bool Attributes::get(std::string_view key, std::vector<double>& value) const {
  return read(key, value, parse_list<double, parse_real>, "numbers such as (0.25, 0.125)");
}

int Attributes::choice(std::string_view key, std::initializer_list<std::string_view> names) const {
  std::string_view given = *names.begin();
  read<std::string_view>(key, given, [](std::string_view text) { return std::optional(text); }, "");
  std::string expected;
  for (const std::string_view& name : names) {
    if (name == given) return static_cast<int>(&name - names.begin());
    expected += (expected.empty() ? "" : " or ") + std::string(name);
  }
  throw std::invalid_argument(std::string(key) + ": expected " + expected + ", got '" +
                              std::string(given) + "'");
}

void Attributes::refuse_unread() const {
  for (int i = 0; i < count_; ++i) {
    const std::string key = keys_[i];
    const bool is_hint =
        key.size() > 4 && key.rfind("__", 0) == 0 && key.substr(key.size() - 2) == "__";
    if (!was_read_[i] && !is_hint) throw std::invalid_argument("has no attribute '" + key + "'");
  }
}

void Attributes::missing(std::string_view key) {
  throw std::invalid_argument(std::string(key) + ": this attribute is required");
}

}  // namespace roikit::mxnet
