// What any attribute text must read as, by other means than bindings/mxnet/attributes.cc uses.
// test_mxnet_attributes.cc tries seeded texts, and fuzz/ tries its own.
#pragma once

#include <strings.h>

#include <cerrno>
#include <cmath>
#include <stdexcept>
#include <string>

#include "attributes.h"
#include "check.h"

namespace oracle {

using Pair = std::array<int64_t, 2>;

inline bool made_of(const std::string& text, const char* characters) {
  return !text.empty() && text.find_first_not_of(characters) == std::string::npos;
}

inline std::string strip(std::string text) {
  while (made_of(text.substr(0, 1), " \t\r\n")) text.erase(0, 1);
  while (!text.empty() && made_of({text.back()}, " \t\r\n")) text.pop_back();
  return text;
}

inline std::optional<int64_t> integer(const std::string& text) {
  char* end = nullptr;
  errno = 0;
  const int64_t value = std::strtoll(text.c_str(), &end, 10);
  const std::string rest = end;
  if (!made_of(text, "+-0123456789L") || end == text.c_str() || errno != 0) return std::nullopt;
  return rest.empty() || rest == "L" ? std::optional(value) : std::nullopt;
}

inline std::optional<double> real(const std::string& text) {
  char* end = nullptr;
  const double value = std::strtod(text.c_str(), &end);
  const std::string rest = end;
  if (!made_of(text.substr(0, end - text.c_str()), "+-.0123456789eE")) return std::nullopt;
  if (!rest.empty() && rest != "f" && rest != "F") return std::nullopt;
  return std::isfinite(value) ? std::optional(value) : std::nullopt;
}

inline std::optional<bool> flag(const std::string& text) {
  const bool yes = strcasecmp(text.c_str(), "true") == 0 || text == "1";
  const bool no = strcasecmp(text.c_str(), "false") == 0 || text == "0";
  return yes || no ? std::optional(yes) : std::nullopt;
}

template <class T>
std::optional<std::vector<T>> list(const std::string& text,
                                   std::optional<T> (*item)(const std::string&)) {
  const std::string ends = text.size() < 2 ? "" : std::string{text.front(), text.back()};
  if (ends != "()" && ends != "[]") return std::nullopt;
  std::vector<std::string> pieces(1);
  for (const char character : text.substr(1, text.size() - 2)) {
    if (character == ',') pieces.emplace_back();
    if (character != ',') pieces.back() += character;
  }
  if (pieces.size() > 1 && strip(pieces.back()).empty()) pieces.pop_back();
  std::vector<T> values;
  for (const std::string& piece : pieces) {
    const auto value = item(strip(piece));
    if (!value) return std::nullopt;
    values.push_back(*value);
  }
  return values;
}

inline std::optional<Pair> pair(const std::string& text) {
  if (const auto both = integer(text)) return Pair{*both, *both};
  const auto sides = list(text, integer);
  if (!sides || sides->size() != 2) return std::nullopt;
  return Pair{(*sides)[0], (*sides)[1]};
}

// What `read` returns, or nothing if it throws, which it must do in the attribute's name.
template <class Read>
auto outcome(Read read) -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (const std::invalid_argument& error) {
    CHECK(std::string(error.what()).rfind("key: expected ", 0) == 0);
    return std::nullopt;
  }
}

// Reads `given` as every type. Returns how many of them accept it.
inline int check(const char* given) {
  const char* key = "key";
  const roikit::mxnet::Attributes attributes(&key, &given, 1);
  const std::string text = strip(given);
  const auto agree = [&](auto fallback, auto expected) {
    const auto got = outcome([&] { return attributes.optional(key, fallback); });
    CHECK(text == "None" ? got == fallback : got == expected);
    return int{expected.has_value()};
  };
  const int choice = outcome([&] { return attributes.choice(key, {"avg", "max"}); }).value_or(-1);
  CHECK(choice == (text == "max" ? 1 : text == "avg" || text == "None" ? 0 : -1));
  return agree(int64_t{5}, integer(text)) + agree(5.0, real(text)) + agree(true, flag(text)) +
         agree(Pair{5, 6}, pair(text)) + agree(std::vector{5.0}, list(text, real));
}

}  // namespace oracle
