#pragma once

#define ST_VERSION "0.1.0"
